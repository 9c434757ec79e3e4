"""`--report-to`. Each tracker's client runs in a process of its own, where it cannot hold up a step."""
