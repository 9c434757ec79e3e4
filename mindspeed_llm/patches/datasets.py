"""Starting up from Megatron's wheel rather than its repository."""

import functools
import importlib.util
from collections.abc import Callable

from mindspeed_llm.patching import Patch


def _unless_compiled(original: Callable[[], None]) -> Callable[[], None]:
    @functools.wraps(original)
    def compile_helpers() -> None:
        if importlib.util.find_spec("megatron.core.datasets.helpers_cpp") is None:
            original()

    return compile_helpers


PATCHES = (
    Patch(
        name="datasets-no-make",
        target="megatron.core.datasets.utils:compile_helpers",
        action="wrap",
        using=_unless_compiled,
        signature="",
        why="The wheel ships the helpers compiled and no Makefile, yet start-up runs make and exits.",
        until="Megatron skips make when the helpers import.",
    ),
)
