"""What a device provides, with a portable version of every kernel."""

import contextlib
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_llm import console
from mindspeed_llm.device import (
    adamw,
    blocked_attention,
    cached_attention,
    delta_rule,
    loss_steps,
    noise,
    partial_attention,
    pinned,
    routing,
    sinks,
)
from mindspeed_llm.device.adamw import Buffers, Hyperparameters
from mindspeed_llm.device.attention_rule import AttentionRule
from mindspeed_llm.device.autograd import Context, first_order
from mindspeed_llm.device.cached_attention import Columns
from mindspeed_llm.device.capture import GraphPool, exact
from mindspeed_llm.device.delta_rule import DeltaInputs, Documents
from mindspeed_llm.device.qkv import Angles, HeadNorms
from mindspeed_llm.device.routing import Groups
from mindspeed_llm.device.sparse import SparseKernels

_FP8_ALIGNMENT = 16


class Device(ABC):
    name: str
    distributed_backend: str
    compiles_small_functions: bool
    runs_cuda_extensions: bool
    data_workers: int
    # The size of one slice of logits: large enough to fill the device, small enough for its caches.
    piece_bytes: int
    timeout_minutes = 10
    fuses_plain_adam = True
    # Without bitsandbytes' kernels, weights are quantised on the host and decoded by `nf4_table`.
    has_nf4_kernels = True
    fuses_attention_dropout = False
    # Its `loss_steps` work in place, and widen nothing, so the logits need not come in slices.
    fuses_loss_steps = False
    computes_values = True
    # Its `adamw` changes nothing under a scale of NaN, so it may start before the host has seen the gradient's norm.
    adamw_ignores_nan = False
    has_graphs = False
    # The types in which its packed attention reads the samples' edges on the device, as a graph needs.
    packs_in_graphs: tuple[torch.dtype, ...] = ()
    # For `--device-graphs auto`. Set it once scripts/check_accelerator.sh has passed on a real device of the kind.
    trusts_graphs = False

    def __init__(self) -> None:
        self._is_prepared = False
        self.fallbacks: set[str] = set()
        # While this is a list, its owner reads the conditions that `check` could not test without a wait.
        self.pending_checks: list[tuple[Tensor, str]] | None = None

    @property
    def choice(self) -> str:
        """What `device.select` knows it by."""
        return self.name

    @property
    def patched_as(self) -> str:
        """The device whose patches it needs."""
        return self.name

    @abstractmethod
    def is_available(self) -> bool: ...

    @abstractmethod
    def max_local_ranks(self) -> int | None:
        """How many ranks this machine can hold; None for any number."""

    @abstractmethod
    def describe(self) -> str:
        """The chip's name."""

    def kernels(self) -> dict[str, str]:
        """What computes each operation here."""
        return {
            "attention": "scaled_dot_product_attention",
            "packed attention": "the same, sample by sample",
            "attention block": "plain PyTorch",
            "soft cap and ALiBi": "a block of queries at a time",
            **dict.fromkeys(("RMSNorm", "SwiGLU", "rotary", "head and loss", "expert permute"), "plain PyTorch"),
            "gated delta rule": "plain PyTorch, in chunks",
            "expert products": "expert by expert",
            "weight gradient": "torch.mm, then add",
            "fp8 product": "widened to fp32",
            "AdamW": "torch's fused kernel",
        }

    def prepare(self) -> None:
        """Make Megatron's CUDA calls work on this device. Runs before Megatron's first import."""
        if not self._is_prepared:
            self._is_prepared = True
            self._prepare()

    @abstractmethod
    def _prepare(self) -> None: ...

    @abstractmethod
    def torch_device(self) -> torch.device: ...

    @abstractmethod
    def set_rng_state(self, state: Tensor) -> None:
        """Switch the generator that this device's random operations draw from."""

    @contextlib.contextmanager
    def drawing_again(self, state: Tensor | None) -> Iterator[None]:
        """Repeat the random draws that followed an earlier state, if there is one."""
        with contextlib.ExitStack() as restoring:
            if state is not None:
                restoring.callback(self.set_rng_state, torch.cuda.get_rng_state())
                self.set_rng_state(state)
            yield

    @abstractmethod
    def peak_memory_mib(self) -> float: ...

    def check(self, condition: Tensor, message: str) -> None:
        """Fail unless it holds, without waiting for the device."""
        torch._assert_async(condition, message)

    def upload(self, tensor: Tensor) -> Tensor:
        return pinned.upload(tensor, self.torch_device())

    def new_graph_pool(self) -> GraphPool:
        raise NotImplementedError(f"a {self.name} has no graphs")

    def has_fp8(self) -> bool:
        """Whether tensors can have the fp8 types at all."""
        return True

    def _within_limits(self, kernel: str, exceeded: str | None) -> bool:
        if exceeded is not None:
            self._note_fallback(kernel, exceeded)
        return exceeded is None

    def _note_fallback(self, kernel: str, case: str) -> None:
        if (text := f"{kernel} does not work with {case}") not in self.fallbacks:
            self.fallbacks.add(text)
            console.say(f"note: {text}, so a slower kernel takes its place.")

    def fused[Function: Callable[..., Any]](self, function: Function) -> Function:
        """A chain of elementwise steps, as one kernel where the device compiles."""
        return function

    @property
    def loss_steps(self) -> Any:
        """A module with the functions of `device.loss_steps`."""
        return loss_steps

    @functools.cached_property
    def sparse(self) -> SparseKernels:
        return SparseKernels(self.piece_bytes)

    def product_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type in which matrices of `dtype` are multiplied fastest, with no loss of precision."""
        return dtype

    def attention_dtype(self, key: Tensor) -> torch.dtype:
        """The same for attention over these [batch, heads, sequence, width] keys."""
        return self.product_dtype(key.dtype)

    def matmul(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        """`a @ b` for matrices, written to `out` if given, and otherwise returned in the product type."""
        dtype = self.product_dtype(a.dtype)
        a, b = a.to(dtype), b.to(dtype)
        if out is None:
            return torch.mm(a, b)
        return torch.mm(a, b, out=out) if out.dtype == dtype else out.copy_(torch.mm(a, b))

    def few_rows_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x @ weight.T` where reading the weight is most of the work, as in generating. Has no autograd."""
        return F.linear(x, weight)

    def add_matmul(self, total: Tensor, a: Tensor, b: Tensor, alpha: float = 1, *, overwrite: bool = False) -> None:
        """`total += alpha * a @ b`, where `total` may be of another type. To `overwrite` it is not to read it."""
        dtype, beta = self.product_dtype(a.dtype), 0 if overwrite else 1
        if total.dtype == dtype:
            total.addmm_(a.to(dtype), b.to(dtype), beta=beta, alpha=alpha)
        elif total.itemsize < dtype.itemsize:
            total.copy_(total.to(dtype).addmm_(a.to(dtype), b.to(dtype), beta=beta, alpha=alpha))
        elif not overwrite:
            total.add_(self.matmul(a, b), alpha=alpha)
        elif alpha == 1:
            total.copy_(self.matmul(a, b))
        else:
            total.copy_(self.matmul(a, b)).mul_(alpha)

    def places_of(self, ids: Tensor, limit: int) -> tuple[Tensor, Tensor]:
        """The ids, which are below `limit`, in a row; and a place of each in that row, the same for all its repeats."""
        row = ids.flatten().sort().values
        return row, torch.searchsorted(row, ids)

    def grouped_matmul(self, rows: Tensor, matrices: Tensor, groups: Groups) -> Tensor:
        """Each group's rows times its own one of the [group, inner, outer] matrices. Has no autograd."""
        output = rows.new_empty(len(rows), matrices.size(2))
        for group, span in groups.filled():
            self.matmul(rows[span], matrices[group], out=output[span])
        return output

    def add_grouped_products(
        self, totals: Tensor, left: Tensor, right: Tensor, groups: Groups, *, overwrite: bool = False
    ) -> None:
        """`totals[group] += left[rows].T @ right[rows]`, for each group's rows."""
        if overwrite:
            totals.zero_()
        for group, span in groups.filled():
            self.add_matmul(totals[group], left[span].t(), right[span])

    def fuses_with_collective(self, rows: Tensor, matrix: Tensor, group: ProcessGroup) -> bool:
        """Whether `all_gather_matmul` and `matmul_reduce_scatter` take these. All of a group's ranks agree."""
        return False

    def all_gather_matmul(
        self, shard: Tensor, matrix: Tensor, group: ProcessGroup, *, with_gathered: bool
    ) -> tuple[Tensor, Tensor | None]:
        """All ranks' rows times the matrix, and those rows, as one operator."""
        raise NotImplementedError

    def matmul_reduce_scatter(self, rows: Tensor, matrix: Tensor, group: ProcessGroup) -> Tensor:
        """This rank's rows of the sum of all ranks' products, as one operator."""
        raise NotImplementedError

    def permute(self, tokens: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
        """A row for each token and each of its [token, choice] experts, sorted by expert; and each choice's row."""
        places = routing.places_of(experts)
        return routing.move(tokens, places, *self._row_moves(tokens)), places

    def unpermute(self, rows: Tensor, places: Tensor, experts: Tensor | None = None) -> Tensor:
        """For each token, the sum of its rows. Given `permute`'s experts, no device keeps the rows for backward."""
        return routing.move(rows, places, *reversed(self._row_moves(rows)))

    def _row_moves(self, rows: Tensor) -> tuple[routing.Move, routing.Move]:
        return routing.spread, routing.collect

    def scaled_matmul(self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
        """`(a * a_scale) @ (b * b_scale)` for fp8 matrices with one scale each."""
        return (torch.mm(a.float(), b.float()) * (a_scale * b_scale)).to(dtype)

    def _aligned_scaled_matmul(
        self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype
    ) -> Tensor:
        # The libraries want aligned sizes, a row-major left side and a column-major right side.
        product = torch._scaled_mm(_aligned(a), _aligned(b.t()).t(), a_scale, b_scale, out_dtype=dtype)
        return product[: a.size(0), : b.size(1)]

    def attention(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """Over [batch, heads, sequence, width] tensors; keys and values may have fewer heads."""
        keys, width = key.size(2), value.size(3)
        if rule.changes_scores or rule.is_windowed(keys) or (rule.dropout and not self.fuses_attention_dropout):
            dtype = self.product_dtype(query.dtype)
            return blocked_attention.attend(query, key, value, rule, dtype, self.piece_bytes, self.drawing_again)
        query, key, value = self._fit_for_flash(query, key, value)
        return self._flash_attention(query, key, value, rule)[..., :width]

    def _fit_for_flash(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        return equally_wide(query, key, value)

    def _flash_attention(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        queries, keys = query.size(2), key.size(2)
        visible = rule.mask(queries, keys, query.device) if rule.needs_mask(queries, keys) else None
        causal, grouped = visible is None and rule.causal and queries > 1, query.size(1) != key.size(1)
        return F.scaled_dot_product_attention(
            query, key, value, visible, rule.dropout, causal, scale=rule.scale, enable_gqa=grouped
        )

    def packed_attention(
        self, query: Tensor, key: Tensor, value: Tensor, sizes: Sequence[int], edges: Tensor, rule: AttentionRule
    ) -> Tensor:
        """Over [tokens, heads, width] tensors of sequences that lie end to end. `edges` is their running sum from 0."""
        return _one_by_one(self.attention, (query, key, value), sizes, rule)

    def attention_with_sinks(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        assert rule.sinks is not None
        kernel = sinks.Kernel(
            functools.partial(self.attention_block, rule=rule),
            functools.partial(self.attention_block_backward, rule=rule),
            functools.partial(self.drawing_again, torch.cuda.get_rng_state() if rule.dropout else None),
        )
        return sinks.WithSinks.apply(query, key, value, rule.sinks[:, None], kernel)

    def packed_attention_with_sinks(
        self, query: Tensor, key: Tensor, value: Tensor, sizes: Sequence[int], edges: Tensor, rule: AttentionRule
    ) -> Tensor:
        return _one_by_one(self.attention_with_sinks, (query, key, value), sizes, rule)

    def attend_to_cache(
        self, query: Tensor, keys: Tensor, values: Tensor, columns: Columns, rule: AttentionRule
    ) -> Tensor:
        """[row, query group, head, width] queries over the first rows of [slot, query group, column, width] tensors."""
        keys, values = keys[: len(query), :, : columns.span], values[: len(query), :, : columns.span]
        if (dtype := self.attention_dtype(keys)) == query.dtype:
            return cached_attention.attend(query, keys, values, columns, rule)
        return cached_attention.attend(query.to(dtype), keys.to(dtype), values.to(dtype), columns, rule).type_as(query)

    def skips_unseen_columns(self, dtype: torch.dtype) -> bool:
        """Whether `attend_to_cache` costs the same at any `span`."""
        return False

    def gumbel_noise(self, keys: Tensor, width: int) -> Tensor:
        """[row, width] in fp32, from each row's three keys of 32 bits."""
        return noise.gumbel(keys, width)

    def delta_rule(self, inputs: DeltaInputs, documents: Documents | None) -> tuple[Tensor, Tensor]:
        """The [batch, sequence, value head, width] output, and each row's last [value head, key, value] state."""
        return delta_rule.chunked(inputs, documents)

    def attention_block(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> tuple[Tensor, Tensor]:
        """The output and each query's log-sum-exp, for merging blocks of keys. Has no autograd."""
        return partial_attention.forward(query, key, value, rule, self.piece_bytes)

    def attention_block_backward(
        self, grad: Tensor, inputs: Sequence[Tensor], output: Tensor, log_sum: Tensor, rule: AttentionRule
    ) -> Sequence[Tensor]:
        """One block's part of the gradients of query, key and value, given the merged `output` and `log_sum`."""
        return partial_attention.backward(grad, inputs, output, log_sum, rule, self.piece_bytes)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
        """Turn pairs of x's [sequence, batch, heads, width] features by [sequence, 1, 1, width] angles."""
        return _Rotary.apply(x, cos, sin, interleaved) if x.requires_grad else _rotate(x, cos, sin, interleaved)

    def split_qkv(self, mixed: Tensor, norms: HeadNorms | None, angles: Angles | None) -> Sequence[Tensor]:
        """Query, key and value from [sequence, batch, group, head, width], where a group ends in its key and value."""
        query, key, value = (each.flatten(2, 3) for each in mixed.split_with_sizes([mixed.size(3) - 2, 1, 1], 3))
        if norms is not None:
            query, key = self.rms_norm(query, norms.query, norms.eps), self.rms_norm(key, norms.key, norms.eps)
        if angles is not None:
            query, key = (self.rotary(x, angles.cos, angles.sin, interleaved=angles.interleaved) for x in (query, key))
        return query, key, value

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """The weight may be in fp32 where x is not."""
        if weight.dtype != x.dtype:
            return self.fused(_wide_rms_norm)(x, weight, eps)
        return F.rms_norm(x, weight.shape, weight, eps)

    def add_rms_norm(self, x: Tensor, branch: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """The norm of `x + branch`, and that sum. Even without a branch, backward may add the two gradients itself."""
        total = x if branch is None else x + branch
        return self.rms_norm(total, weight, eps), total

    def swiglu(self, gate_and_up: Tensor) -> Tensor:
        """`silu(gate) * up`, for the two halves of the last dimension."""
        return _SwiGLU.apply(gate_and_up)

    def weighted_swiglu(self, gate_and_up: Tensor, weights: Tensor) -> Tensor:
        """Each row's activation times its weight. It keeps only its inputs for backward."""
        return _WeightedSwiGLU.apply(gate_and_up, weights, self)

    def swiglu_backward(self, gate_and_up: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """The input's gradient, and the activation again. Has no autograd."""
        return _swiglu_gradient(gate_and_up, grad), self.swiglu(gate_and_up)

    def l2_norm(self, tensors: Sequence[Tensor]) -> Tensor:
        """The norm of all of the tensors as one vector, in fp32."""
        widening = {} if all(tensor.dtype == torch.float32 for tensor in tensors) else {"dtype": torch.float32}
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(list(tensors), 2, **widening)))

    def adamw(self, runs: Sequence[Buffers], settings: Hyperparameters, grad_scale: Tensor) -> None:
        """One step with the gradients times `grad_scale`, which is on the device if `adamw_ignores_nan`."""
        adamw.update(runs, settings, float(grad_scale))

    def copy_all(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """The two may differ in type."""
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def _one_by_one(
    attend: Callable[[Tensor, Tensor, Tensor, AttentionRule], Tensor],
    packed: Sequence[Tensor],
    sizes: Sequence[int],
    rule: AttentionRule,
) -> Tensor:
    parts = (tensor.transpose(0, 1)[None].split(list(exact(sizes)), 2) for tensor in packed)
    rows = [output[0].transpose(0, 1) for output in map(attend, *parts, itertools.repeat(rule))]
    return rows[0] if len(rows) == 1 else torch.cat(rows)


def equally_wide(*tensors: Tensor) -> list[Tensor]:
    """Flash kernels want one head size, and zeros change neither the scores nor the rest of the output."""
    width = max(tensor.size(-1) for tensor in tensors)
    return [F.pad(tensor, (0, width - tensor.size(-1))) if tensor.size(-1) < width else tensor for tensor in tensors]


def _wide_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)


def _aligned(matrix: Tensor) -> Tensor:
    rows, columns = (-size % _FP8_ALIGNMENT for size in matrix.shape)
    return F.pad(matrix.view(torch.uint8), (0, columns, 0, rows)).contiguous().view(matrix.dtype)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, direction: int = 1) -> Tensor:
    """Both features of a pair have the same angle."""
    output, half = x * cos, x.size(-1) // 2
    first, second = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    sin = sin[..., first]
    output[..., first].addcmul_(x[..., second], sin, value=-direction)
    output[..., second].addcmul_(x[..., first], sin, value=direction)
    return output


class _Rotary(torch.autograd.Function):
    """Backward turns the other way, in half the kernels that autograd would take."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.turn = cos, sin, interleaved
        return _rotate(x, cos, sin, interleaved)

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, interleaved = ctx.turn
        return _rotate(grad, cos, sin, interleaved, direction=-1), None, None, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, gate_and_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_and_up)
        gate, up = gate_and_up.chunk(2, -1)
        return F.silu(gate).mul_(up)

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> Tensor:
        return _swiglu_gradient(ctx.saved_tensors[0], grad)


class _WeightedSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, gate_and_up: Tensor, weights: Tensor, kernels: Device) -> Tensor:
        ctx.save_for_backward(gate_and_up, weights)
        ctx.kernels = kernels
        return (kernels.swiglu(gate_and_up) * weights[:, None]).to(gate_and_up.dtype)

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        gate_and_up, weights = ctx.saved_tensors
        grad_input, activation = ctx.kernels.swiglu_backward(gate_and_up, (grad * weights[:, None]).to(grad.dtype))
        products = grad.to(torch.promote_types(grad.dtype, weights.dtype)) * activation
        return grad_input, products.sum_to_size(len(weights), 1).squeeze(1), None


def _swiglu_gradient(gate_and_up: Tensor, grad: Tensor) -> Tensor:
    result = torch.empty_like(gate_and_up)
    (gate, up), (grad_gate, grad_up) = gate_and_up.chunk(2, -1), result.chunk(2, -1)
    torch.ops.aten.silu_backward(grad * up, gate, grad_input=grad_gate)
    torch.mul(F.silu(gate), grad, out=grad_up)
    return result
