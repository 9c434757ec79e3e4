"""One HTML page from metrics files. Needs only the standard library."""
