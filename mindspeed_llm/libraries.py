"""The libraries that Megatron uses merely because they can be imported, and hiding them from it.

Only Megatron's own `import` statements fail. The rest of the process can still use the libraries.
"""

import builtins
import importlib.util
import sys
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType

__all__ = ["hide", "show"]

ENGINE = ("transformer_engine", "transformer_engine_torch")
APEX = (
    *("apex", "amp_C", "fused_weight_gradient_mlp_cuda"),
    *("scaled_softmax_cuda", "scaled_masked_softmax_cuda", "scaled_upper_triang_masked_softmax_cuda"),
)
# As it loads, Megatron swaps these in for its optimizer, norms, router and RoPE, whichever layers are built.
KERNELS = (*ENGINE, *APEX)
# Only its inference engines and its distillation call these, but it imports them, and a broken one ends the process.
IMPORTED = ("flash_attn", "flash_attn_3", "flashattn_hopper", "flash_mla", "flashinfer", "modelopt")
# Each with the beginnings of the flags that ask for it.
SERVICES = {
    "wandb": (),  # Its client runs in a process of its own.
    "one_logger": ("--one-logger-", "--app-tag-run-"),
    "nvidia_resiliency_ext": ("--enable-ft-package", "--fault-injector-"),
}
# Megatron takes Muon's library for absent unless it has this module, which came after release 0.3.
_SOAP = "emerging_optimizers.legacy_soap"
ALL = (*KERNELS, *IMPORTED, *SERVICES)

_hidden: set[str] = set()
_next_import = builtins.__import__
_is_hooked = False


def hide(names: Iterable[str] = ALL) -> None:
    """From Megatron. It is too late for kernels that Megatron has taken already."""
    global _is_hooked, _next_import
    _hidden.update(set(names) - set(taken()))
    if not _is_hooked and any(map(is_installed, _hidden)):  # Elsewhere, imports stay as they are.
        _is_hooked, _next_import = True, builtins.__import__
        vars(builtins)["__import__"] = _import


def show(names: Iterable[str] = ALL) -> None:
    """To Megatron. Once it has loaded without a kernel, that stays hidden: half of Megatron must not get it."""
    _hidden.difference_update(set(names) - set(KERNELS if _has_megatron_looked() else ()))


def is_installed(name: str) -> bool:
    """Without importing it."""
    return sys.modules[name] is not None if name in sys.modules else importlib.util.find_spec(name) is not None


def is_visible(name: str) -> bool:
    return name not in _hidden and is_installed(name)


def taken() -> list[str]:
    """The kernels that Megatron has loaded with."""
    loaded = KERNELS if _has_megatron_looked() else ()
    return [name for name in loaded if name not in _hidden and sys.modules.get(name) is not None]


def problem_for_our_layers() -> str | None:
    if not (names := taken()):
        return None
    return (
        f"Megatron is loaded with {names[0]}, which would change this job's results. Import mindspeed_llm.api before "
        "Megatron, or run this job in a process of its own."
    )


def complete_emerging_optimizers() -> None:
    """Before Megatron loads. The stand-in registers no optimizer, and Megatron only imports it."""
    if is_installed("emerging_optimizers") and not is_installed(_SOAP):
        sys.modules[_SOAP] = ModuleType(_SOAP)
        vars(sys.modules[_SOAP])["SOAP"] = None


def has_only_muon() -> bool:
    """Whether that library is older than Megatron's other optimizers need."""
    return getattr(sys.modules.get(_SOAP), "SOAP", None) is None


def _has_megatron_looked() -> bool:
    return "megatron.core.utils" in sys.modules  # Its parent is there already while the hooks before it run.


def _import(
    name: str,
    globals: Mapping[str, object] | None = None,
    locals: Mapping[str, object] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    # A finder would not do: none is asked about a module that someone else has imported.
    top = name.partition(".")[0]
    if top in _hidden and not level and str((globals or {}).get("__name__")).startswith("megatron."):
        raise ModuleNotFoundError(f"No module named {top!r}: mindspeed_llm hides it from Megatron", name=top)
    return _next_import(name, globals, locals, fromlist, level)
