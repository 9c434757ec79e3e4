"""The error that users are meant to read."""

import errno
import os
from collections.abc import Iterator, Sequence

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class OrderlyInterrupt(KeyboardInterrupt):
    """Ctrl-C, once every rank has ended its step and saved."""


class UserError(Exception):
    """Bad input. The message names the flag or the file, and the cure; commands print it without a traceback."""


def one_line(error: BaseException | str, limit: int | None = None) -> str:
    """A library's message, for quoting in ours."""
    return " ".join(str(error).split())[:limit]


def causes_of(error: BaseException) -> Iterator[BaseException]:
    """The error, and each that led to it."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        seen.append(cause)
        yield cause
        cause = cause.__cause__ or cause.__context__


def lack_of_space(error: BaseException) -> str | None:
    """The system's words, if a full disk, a quota or a limit on a file's size is behind the error.

    Libraries in Rust quote the error's number in one of their own, and torch raises another while it cleans up.
    """
    for cause in causes_of(error):
        for number in _NO_SPACE:
            if getattr(cause, "errno", None) == number or f"(os error {number})" in str(cause):
                return os.strerror(number)
    return None


def all_at_once(problems: Sequence[str]) -> UserError:
    """So that a job in a queue does not fail once for each."""
    distinct = list(dict.fromkeys(problems))
    return UserError(distinct[0] if len(distinct) == 1 else "\n  ".join(["several flags are wrong:", *distinct]))
