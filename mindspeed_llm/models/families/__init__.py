"""One module for each family. Every public `Family` that a module here defines is found by its model_type."""

import functools
import importlib
import pkgutil

from mindspeed_llm.models.family import Family


@functools.cache
def all_families() -> dict[str, Family]:
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    public = [value for module in modules for name, value in vars(module).items() if not name.startswith("_")]
    return dict(sorted({each.model_type: each for each in public if isinstance(each, Family)}.items()))
