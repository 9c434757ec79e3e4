"""Telling a second Ctrl-C from an echo of the first."""

import time

# A wrapper in the terminal's process group, such as `timeout`, passes on the signal that its child has had already.
ECHO_SECONDS = 0.3


class Presses:
    def __init__(self) -> None:
        self.count, self._first_at = 0, 0.0

    def is_new(self) -> bool:
        """Counts it, if so."""
        if not self.count:
            self._first_at = time.monotonic()
        elif time.monotonic() < self._first_at + ECHO_SECONDS:
            return False
        self.count += 1
        return True
