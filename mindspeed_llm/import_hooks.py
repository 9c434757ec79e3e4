"""Running code just before and just after a module's first import."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

type Hook = Callable[[], None]


def around_import(name: str, *, before: Hook | None = None, after: Hook | None = None) -> None:
    """Call `before` and `after` around the execution of a module, or both at once if it is loaded already."""
    hooks = (before or _nothing, after or _nothing)
    if name in sys.modules:
        for hook in hooks:
            hook()
    else:
        sys.meta_path.insert(0, _Finder(name, *hooks))


def _nothing() -> None:
    pass


class _Finder(MetaPathFinder):
    def __init__(self, name: str, before: Hook, after: Hook) -> None:
        self.name, self.before, self.after = name, before, after

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec is not None and spec.loader is not None:
                spec.loader = _Loader(spec.loader, self)
                return spec
        return None


class _Loader(Loader):
    def __init__(self, real: Loader, finder: _Finder) -> None:
        self._real, self._finder = real, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._real.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        name = self._finder.name
        self._finder.before()
        self._real.exec_module(module)
        parent, _, child = name.rpartition(".")
        if parent:
            # Python binds this only once we return, and the hook's own imports may need it.
            setattr(sys.modules[parent], child, module)
        self._finder.after()
        sys.meta_path.remove(self._finder)
