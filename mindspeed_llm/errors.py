"""The error that users are meant to read."""


class UserError(Exception):
    """Bad input. The message names the flag or the file, and the cure; commands print it without a traceback."""


def one_line(error: BaseException, limit: int | None = None) -> str:
    """A library's message, for quoting in ours."""
    return " ".join(str(error).split())[:limit]
