"""Ending a failed command with one message, however many ranks fail."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from mindspeed_llm.errors import UserError
from mindspeed_llm.patching import PatchError

MARKER = "failure-reported"


@contextlib.contextmanager
def reported(*, with_traceback: bool) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if "TORCHELASTIC_ERROR_FILE" not in os.environ:  # Otherwise the launcher says so.
            sys.stderr.write("\ninterrupted\n")
        sys.exit(130)
    except Exception as error:
        expected = isinstance(error, UserError | PatchError)
        text = traceback.format_exc() if with_traceback or not expected else ""
        if expected:
            text += f"error: {error}\n"
        if _is_first_to_fail():
            sys.stderr.write(text)
            sys.stderr.flush()
        sys.exit(2 if expected else 1)


def _is_first_to_fail() -> bool:
    """On this machine. Later failures are the same one, or follow from it."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not error_file:
        return True
    try:
        # torchrun gives each rank a folder inside one for the attempt.
        (Path(error_file).parent.parent / MARKER).touch(exist_ok=False)
    except FileExistsError:
        return False
    except OSError:
        pass
    return True
