"""The error that users are meant to read."""


class UserError(Exception):
    """Bad input. The message names the flag or the file, and the cure; commands print it without a traceback."""
