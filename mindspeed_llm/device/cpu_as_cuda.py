"""Points the CUDA calls that Megatron makes at the CPU.

`torch.cuda.is_available()` is False throughout, so torch and other libraries keep their CPU paths.
"""

import contextlib
import functools
import logging
import sys
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.jit._builtins import _register_builtin
from torch.utils._device import _device_constructors

_CPU = torch.device("cpu")
_FACTORIES = (
    *("tensor", "as_tensor", "empty", "empty_strided", "zeros", "ones", "full", "arange", "linspace", "eye"),
    *("rand", "randn", "randint", "randperm"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
)
_TENSOR_FACTORIES = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")
# Megatron demands CUDA_DEVICE_MAX_CONNECTIONS=1 below this capability.
_CAPABILITY = (10, 0)

_installed = False


def install(peak_memory_bytes: Callable[[], int]) -> None:
    global _installed
    if _installed:
        return
    _installed = True
    _redirect_tensors()
    _describe_one_device(peak_memory_bytes)
    _run_streams_in_order()
    _share_the_cpu_generator()


def _names_cuda(device: Any) -> bool:
    if isinstance(device, str):
        return device.startswith("cuda")
    return type(device) is int or (isinstance(device, torch.device) and device.type == "cuda")


def _called_by_megatron() -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").startswith("megatron.")


def _set(owner: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _returning(value: Any) -> Callable[..., Any]:
    # A new function each time: torch.compile refuses one object under several of torch's names.
    return lambda *args, **kwargs: value


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if _names_cuda(kwargs.get("device")):
            kwargs["device"] = _CPU
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return create


def _redirect_tensors() -> None:
    # `with torch.device(...)` knows the factories by identity, from a list that it makes once. If that list held our
    # wrappers, the context would do nothing, and transformers would load models with undefined rotary tables.
    _device_constructors()
    for owner, names in ((torch, _FACTORIES), (torch.Tensor, _TENSOR_FACTORIES)):
        _set(owner, **{name: _on_cpu(getattr(owner, name)) for name in names})
    for name in _FACTORIES:  # TorchScript knows them by identity too.
        _register_builtin(getattr(torch, name), f"aten::{name}")
    real_to, real_type = torch.Tensor.to, torch.Tensor.type

    def to(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if args and _names_cuda(args[0]):
            args = (_CPU, *args[1:])
        elif _names_cuda(kwargs.get("device")):
            kwargs["device"] = _CPU
        return real_to(self, *args, **kwargs)

    def type_(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real_type(self, *args, **kwargs)
        # Megatron's optimizers sort parameters by names such as "torch.cuda.FloatTensor".
        if isinstance(result, str) and _called_by_megatron():
            return result.replace("torch.", "torch.cuda.")
        return result

    _set(
        torch.Tensor,
        to=to,
        type=type_,
        cuda=lambda self, *args, **kwargs: self,
        pin_memory=lambda self, *args, **kwargs: self,
        record_stream=_returning(None),
    )


def _describe_one_device(peak_memory_bytes: Callable[[], int]) -> None:
    major, minor = _CAPABILITY
    _set(
        torch.cuda,
        is_available=_returning(False),
        # Megatron builds no process groups when it counts no devices.
        device_count=lambda: int(_called_by_megatron()),
        current_device=_returning(0),
        set_device=_returning(None),
        get_device_capability=_returning(_CAPABILITY),
        get_device_properties=_returning(SimpleNamespace(name="cpu", major=major, minor=minor, total_memory=0)),
        empty_cache=_returning(None),
        memory_stats=lambda *args, **kwargs: defaultdict(int),
        memory_allocated=_returning(0),
        memory_reserved=_returning(0),
        device_memory_used=_returning(0),
        max_memory_allocated=lambda *args, **kwargs: peak_memory_bytes(),
        max_memory_reserved=lambda *args, **kwargs: peak_memory_bytes(),
    )


class _Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    record = wait = synchronize = _returning(None)
    query = _returning(True)
    elapsed_time = _returning(0.0)


class _Stream(contextlib.nullcontext[None]):
    cuda_stream = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    wait_stream = wait_event = synchronize = _returning(None)
    query = _returning(True)
    record_event = _returning(_Event())
    priority_range = staticmethod(_returning((0, 0)))


def _run_streams_in_order() -> None:
    stream = _Stream()
    _set(
        torch.cuda,
        Stream=_Stream,
        Event=_Event,
        stream=_returning(stream),
        current_stream=_returning(stream),
        default_stream=_returning(stream),
        set_stream=_returning(None),
        synchronize=_returning(None),
        is_current_stream_capturing=_returning(False),
    )
    _set(
        torch.cuda.nvtx,
        range_push=_returning(None),
        range_pop=_returning(None),
        range=lambda *args, **kwargs: contextlib.nullcontext(),
    )


def _share_the_cpu_generator() -> None:
    """Without this, seeding does nothing and all tensor-parallel ranks draw the same shard."""
    generator = torch.default_generator
    for owner in (torch.cuda, torch.cuda.random):
        _set(
            owner,
            get_rng_state=lambda *args, **kwargs: generator.get_state(),
            set_rng_state=lambda state, *args, **kwargs: generator.set_state(state),
        )
    _set(
        torch.cuda,
        manual_seed=lambda seed: generator.manual_seed(seed),
        initial_seed=lambda: generator.initial_seed(),
        default_generators=(generator,),
    )
    # Megatron warns whenever a device stream moves the CPU's generator, and here they are one.
    logging.getLogger("megatron.core.tensor_parallel.random").addFilter(
        lambda record: "CPU RNG state changed" not in record.getMessage()
    )
