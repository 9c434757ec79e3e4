"""Watches every operator and Python call of a job that runs on meta tensors."""

import contextlib
import dataclasses
import sys
import traceback
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType

import torch
from torch import Tensor
from torch._C._distributed_c10d import FakeWork, ProcessGroup
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from mindspeed_llm.device.tracing import costs
from mindspeed_llm.device.tracing.collectives import Collective
from mindspeed_llm.device.tracing.costs import Kernel, bytes_of, on_device
from mindspeed_llm.device.tracing.rates import H100
from mindspeed_llm.device.tracing.step import Step
from mindspeed_llm.device.tracing.values import Values

META = torch.device("meta")

_OWN_FOLDER = str(Path(__file__).parent)
# A real GPU would make none of the calls in these.
_OWN_FILES = ("redirect.py", "_as_cuda.py", "_pytree.py", "simple_registry.py", "weakref.py", "collections/__init__.py")
_LAUNCH_NOTHING = ("_unsafe_view", "set_", "record_stream", "is_pinned")
_NOT_COMPUTED = ("attention", "mm", "_fused", "layer_norm_backward")
_PARTS_OF_THE_OPTIMIZER = ("zero_grad_buffer", "scale_gradients")


class Meter(TorchDispatchMode):
    """Memory is followed for as long as it is entered. The rest is counted within `begin_step` and `end_step`."""

    def __init__(self) -> None:
        super().__init__()
        self.values, self.step = Values(), Step(H100)
        self.live_bytes = 0
        self._storages: set[int] = set()
        # While the Python object lives, torch hands the caller that same one.
        self._unawaited: dict[int, tuple[FakeWork, Collective]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Its wrapper would count as the job's Python calls.

    def begin_step(self) -> None:
        self.step = Step(H100, peak_bytes=self.live_bytes)
        sys.setprofile(self._count_call)

    def end_step(self) -> Step:
        sys.setprofile(None)
        step, self.step = self.step, Step(H100)
        return step

    @contextlib.contextmanager
    def aside(self) -> Iterator[Step]:
        """Counts into a step of its own."""
        outer, self.step = self.step, Step(H100, peak_bytes=self.live_bytes)
        try:
            yield self.step
        finally:
            self.step = outer

    def launch(self, kernel: Kernel) -> None:
        with _Unwatched():
            if kernel.kind == "elementwise" and any(map(_is_the_optimizers, _frames())):
                kernel = dataclasses.replace(kernel, kind="optimizer")
            self.step.launch([kernel])

    def wait(self, until: float | None = None) -> None:
        with _Unwatched():
            frame = next(each for each in _frames() if not (_is_own(each) or _module_of(each).startswith("torch.")))
            source = f"{_module_of(frame).replace('.', '/')}.py:{frame.f_lineno} in {frame.f_code.co_name}"
            self.step.wait(source, until)

    def _count_call(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and not _is_own(frame):
            self.step.call()

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        with _Unwatched():
            if func.namespace == "c10d":
                return self._collective(func, args, kwargs or {})
            return self._operator(func, args, kwargs or {})

    def _collective(self, operator: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """Counted, not timed. Every rank is taken to hold what this one does."""
        group = next(ProcessGroup.unbox(each) for each in args if isinstance(each, torch.ScriptObject))
        name = operator.overloadpacket.__name__
        work = FakeWork()
        if group.size() > 1 and name != "recv_":  # Its sender counts it.
            started = self.start_collective(name, group.group_name, max(map(bytes_of, args)))
            declared = operator._schema.arguments
            named = {each.name: each.default_value for each in declared} | dict(kwargs)
            named |= dict(zip((each.name for each in declared), args, strict=False))
            if named.get("async_op", True):
                self._unawaited[id(work)] = work, started
            else:
                self.step.collectives.wait_for(started)
        if name == "barrier":
            self.wait()
        elif self.values.are_kept(args):
            self.values.computed(operator, args, kwargs)
        return (args[0], work.boxed()) if len(operator._schema.returns) == 2 else work.boxed()

    def start_collective(self, operator: str, group: str, size: int) -> Collective:
        self.step.collective_bytes += size
        return self.step.collectives.start(operator, group, size)

    def wait_for(self, work: FakeWork) -> bool:
        """The device's stream waits, not the host."""
        if id(work) in self._unawaited:
            self.step.collectives.wait_for(self._unawaited.pop(id(work))[1])
        return True

    def _operator(self, operator: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        name, given = operator.overloadpacket.__name__, (args, kwargs)
        crosses = _crosses(name, args, kwargs)
        waits = crosses and not (kwargs.get("non_blocking") or args[2:] == (True,))
        try:
            # The meta kernel of fused Adam takes it apart, tensor by tensor.
            result = None if name.startswith("_fused_adam") else operator(*args, **kwargs)
        except (NotImplementedError, RuntimeError):
            if not on_device(given):
                raise
            # Its result depends on values, which the host would have to wait for.
            result, waits = self.values.computed(operator, args, kwargs), waits or not crosses
            if not crosses:
                result = tree_map_only(Tensor, lambda tensor: torch.empty_like(tensor, device=META), result)
        self._follow_memory(result)
        is_free = operator.is_view or name in _LAUNCH_NOTHING or "empty" in name or operator.namespace == "profiler"
        if is_free or not on_device((given, result)):
            return result
        is_computed = operator.namespace == "aten" and not any(word in name for word in _NOT_COMPUTED)
        if is_computed and self.values.are_kept((given, result)):
            self.values.assign(result, self.values.computed(operator, args, kwargs))
        self.launch(costs.of_operator(operator, args, kwargs, result))
        if waits:
            self.wait()
        return result

    def _follow_memory(self, result: object) -> None:
        for tensor in on_device(result):
            if id(storage := tensor.untyped_storage()) not in self._storages:
                self._storages.add(id(storage))
                self.live_bytes += storage.nbytes()
                self.step.peak_bytes = max(self.step.peak_bytes, self.live_bytes)
                weakref.finalize(storage, self._free, id(storage), storage.nbytes()).atexit = False

    def _free(self, storage_id: int, size: int) -> None:
        self.live_bytes -= size
        self._storages.remove(storage_id)
        self.values.forget(storage_id)


class _Unwatched:
    """Keeps the libraries that the meter calls out of the count of Python calls."""

    def __enter__(self) -> None:
        self._profile = sys.getprofile()
        sys.setprofile(None)

    def __exit__(self, *error: object) -> None:
        sys.setprofile(self._profile)


def _crosses(name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether it copies between the host and the device."""
    if name == "copy_":
        return bool(on_device(args[0])) != bool(on_device(args[1]))
    target = kwargs.get("device")
    return name == "_to_copy" and target is not None and bool(on_device(args[0])) != (target == META)


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_own(frame: FrameType) -> bool:
    return (file := frame.f_code.co_filename).startswith(_OWN_FOLDER) or file.endswith(_OWN_FILES)


def _is_the_optimizers(frame: FrameType) -> bool:
    return ".optim" in _module_of(frame) or frame.f_code.co_name in _PARTS_OF_THE_OPTIMIZER


METER = Meter()
