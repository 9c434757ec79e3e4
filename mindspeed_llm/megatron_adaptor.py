"""Registers every patch, to be applied when Megatron loads. Imports neither torch nor Megatron by itself."""

import importlib
import importlib.util
import sys
import warnings
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

from mindspeed_llm import device, libraries
from mindspeed_llm.errors import UserError
from mindspeed_llm.import_hooks import around_import
from mindspeed_llm.patching import Patch, Patcher

__all__ = ["all_patches", "apply", "is_applied", "undo"]

# The modules of mindspeed_llm.patches, under the Megatron package that they change.
_SUBJECTS = {
    "megatron.core": (
        "embedding",
        "head",
        "recompute",
        "norm",
        "rotary",
        "optimizer",
        "optimizer_groups",
        "master_weights",
        "sharded_state",
        "fused_adam",
        "fsdp",
        "mla",
        "moe_metrics",
        "datasets",
        "core_on_device",
    ),
    "megatron.training": (
        "arguments",
        "checkpoint_keys",
        "mtp",
        "torch_format",
        "resume",
        "metadata",
        "saving",
        "dumps",
        "host_waits",
        "training_on_device",
    ),
}

# Megatron imports these on every device, and they import triton unguarded.
_NEED_TRITON = (
    "megatron.core.transformer.moe.ops.paged_stash",
    "megatron.core.ssm.ops.common.causal_conv1d_varlen",
    "megatron.core.ssm.ops.mamba2.batch_invariant_decode",
    "emerging_optimizers.triton_kernels",  # Muon's library. Only --muon-use-syrk calls them.
)

# The adaptor's own import fails beside this Megatron, and leaves the second behind.
_MINDSPEED_ADAPTOR = ("mindspeed.megatron_adaptor", "mindspeed.features_manager")

_patcher = Patcher("megatron")


def all_patches() -> list[Patch]:
    """Every patch, whichever device needs it. Loads Megatron."""
    return [patch for package in _SUBJECTS for patch in _patches_of(package)]


def is_applied(patch: Patch) -> bool:
    return _patcher.is_applied(patch)


def apply() -> None:
    """Patch the parts of Megatron that are loaded. Needed only after `undo`."""
    for package in _SUBJECTS:
        if package in sys.modules:
            _apply_to(package)


def undo() -> None:
    """Take every patch out of Megatron. The device layer stays."""
    _patcher.undo()


def _patches_of(package: str) -> list[Patch]:
    importlib.import_module(package)
    modules = [importlib.import_module(f"mindspeed_llm.patches.{subject}") for subject in _SUBJECTS[package]]
    return [patch for module in modules for patch in module.PATCHES]


def _apply_to(package: str) -> None:
    name = device.current().patched_as
    _patcher.apply(patch for patch in _patches_of(package) if not patch.devices or name in patch.devices)


def _refuse_mindspeeds_adaptor() -> None:
    if not sys.modules.keys().isdisjoint(_MINDSPEED_ADAPTOR):
        raise UserError(
            "MindSpeed's adaptor was imported first. It is for an older Megatron, and has already changed torch. "
            "Remove `import mindspeed.megatron_adaptor`: mindspeed_llm takes its place."
        )


def _prepare_for_megatron() -> None:
    _refuse_mindspeeds_adaptor()
    device.current().prepare()
    if not device.current().runs_cuda_extensions:  # Apex imports anywhere, and then its optimizer and norms fail.
        libraries.hide(libraries.APEX)
    # A fake triton would mislead torch, so the stand-ins take the place of those modules instead.
    if importlib.util.find_spec("triton") is None:
        for name in _NEED_TRITON:
            sys.modules.setdefault(name, _KernelsWithoutTriton(name))
    libraries.complete_emerging_optimizers()


class _KernelsWithoutTriton(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise RuntimeError(f"{self.__name__}.{name} needs triton, which is not installed")

        return refuse


def _keep_megatron_eager(*, too_late: bool) -> None:
    if device.current().compiles_small_functions:
        return
    sys.modules["megatron.core.jit"].disable_jit_fuser()
    if too_late:
        warnings.warn(
            "Megatron was imported before mindspeed_llm, so its small fused functions stay under torch.compile. "
            f"On {device.current().name} that needs a compiler and slows the first steps. Import mindspeed_llm first.",
            stacklevel=2,
        )


_refuse_mindspeeds_adaptor()
around_import("megatron.core.jit", after=partial(_keep_megatron_eager, too_late="megatron.core.jit" in sys.modules))
around_import("megatron.core", before=_prepare_for_megatron, after=partial(_apply_to, "megatron.core"))
around_import("megatron.training", after=partial(_apply_to, "megatron.training"))
