"""Keeping passwords and keys out of what is sent to a tracker, and out of the errors that one quotes."""

import os
import re

_HIDDEN = "[hidden]"
_SECRET = r"(?:password|passwd|secret|credentials?|(?:api|access|private)[-_]?key|(?:hf|hub|auth|access|api)[-_]token)"
_SECRET_NAME = re.compile(rf"(?:^|_){_SECRET}(?:$|_)", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r"(?:^|_)(?:KEY|TOKEN|SECRET|PASSWORD)(?:$|_)")
_SHORTEST_KEY = 8
# Each keeps its group: a URL's login, its query, NAME=VALUE, and a token of Hugging Face's.
_IN_TEXT = (
    re.compile(r"(://)[^/\s]+(?=@)"),
    re.compile(r"(://[^\s?]*\?)\S+"),
    re.compile(rf"({_SECRET}['\"]?\s*[=:]\s*)[^\s,}}]+", re.IGNORECASE),
    re.compile(r"\b()hf_[A-Za-z0-9]{30,}"),
)

type Value = str | int | float | bool | list[Value] | None


def without_secrets(text: str) -> str:
    for name, secret in os.environ.items():
        if len(secret) >= _SHORTEST_KEY and _SECRET_VARIABLE.search(name):
            text = text.replace(secret, _HIDDEN)
    for pattern in _IN_TEXT:
        text = pattern.sub(rf"\1{_HIDDEN}", text)
    return text


def shown(name: str, value: object) -> Value:
    """A setting, as JSON can hold it."""
    if value is None or isinstance(value, bool):
        return value
    if _SECRET_NAME.search(name):
        return _HIDDEN
    if isinstance(value, list | tuple):
        return [shown(name, each) for each in value]
    return value if isinstance(value, int | float) else without_secrets(str(value))
