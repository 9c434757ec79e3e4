"""Turning tokens into text as they come."""

from collections.abc import Callable, Sequence

type Decode = Callable[[list[int]], str]

_UNFINISHED = "\ufffd"


def cut_at_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.find(stop) for stop in stops if stop in text), default=len(text))]


class TextStream:
    """Gives out only whole characters, and holds back what may be the start of a stop string."""

    def __init__(self, decode: Decode, stops: Sequence[str]) -> None:
        self._decode, self._stops = decode, stops
        # A token's text can depend on the one before, so the last piece's tokens are decoded again with the new ones.
        self._earlier: list[int] = []
        self._new: list[int] = []
        self._held = ""
        self.given = 0
        self.has_stopped = False

    def add(self, token: int) -> str:
        self._new.append(token)
        piece = self._decode(self._earlier + self._new)[len(self._decode(self._earlier)) :]
        text = self._held + piece
        if any(stop in text for stop in self._stops):
            self.has_stopped = True
            return ""
        if not piece or piece.endswith(_UNFINISHED):
            return ""
        self._earlier, self._new = self._new, []
        begun = (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        safe = len(text) - max(begun, default=0)
        self._held, self.given = text[safe:], self.given + safe
        return text[:safe]
