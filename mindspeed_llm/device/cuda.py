"""NVIDIA GPUs. Megatron is written for them, so torch is left alone."""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mindspeed_llm.device import cuda_varlen, fla_kernels, sinks
from mindspeed_llm.device.adamw import Buffers, Hyperparameters
from mindspeed_llm.device.attention_rule import AttentionRule
from mindspeed_llm.device.base import Device, equally_wide
from mindspeed_llm.device.cached_attention import Columns
from mindspeed_llm.device.capture import GraphPool
from mindspeed_llm.device.delta_rule import DeltaInputs, Documents
from mindspeed_llm.device.graph_pool import TorchGraphPool
from mindspeed_llm.device.qkv import Angles, HeadNorms
from mindspeed_llm.device.routing import Groups, Move


class Cuda(Device):
    name = "cuda"
    distributed_backend = "nccl"
    compiles_small_functions = True
    runs_cuda_extensions = True
    data_workers = 2
    piece_bytes = 128 * 2**20
    fuses_attention_dropout = True
    fuses_loss_steps = True
    adamw_ignores_nan = True
    has_graphs = True
    packs_in_graphs = (torch.bfloat16, torch.float16)

    def is_available(self) -> bool:
        # Counting does not start the driver, which reads the variable set in `prepare` only once.
        return torch.version.cuda is not None and torch.cuda.device_count() > 0

    def max_local_ranks(self) -> int:
        return torch.cuda.device_count()

    def describe(self) -> str:
        return torch.cuda.get_device_name()

    def kernels(self) -> dict[str, str]:
        return super().kernels() | {
            "packed attention": cuda_varlen.describe() if _has_flash() else "the same, sample by sample",
            "attention block": "torch's flash kernel in 16 bits" if _has_flash() else "plain PyTorch",
            **dict.fromkeys(
                ("RMSNorm", "SwiGLU", "rotary", "head and loss", "expert permute", "AdamW"), "our Triton kernels"
            ),
            **fla_kernels.described(),
            "weight gradient": "torch.addmm into fp32",
            "expert products": "torch._grouped_mm in bf16" if _has_grouped_products() else "expert by expert",
            "fp8 product": "torch._scaled_mm" if _has_fp8_products() else "widened to fp32",
        }

    def _prepare(self) -> None:
        # Tensor parallelism overlaps its collectives with products only if kernels start in the order given.
        if not torch.cuda.is_initialized():
            os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

    def torch_device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device())

    def set_rng_state(self, state: Tensor) -> None:
        torch.cuda.set_rng_state(state)

    def peak_memory_mib(self) -> float:
        return torch.cuda.max_memory_allocated() / 2**20

    def fused[Function: Callable[..., Any]](self, function: Function) -> Function:
        return _compiled(function)

    @property
    def loss_steps(self) -> Any:
        return _triton_kernels()

    def new_graph_pool(self) -> GraphPool:
        return TorchGraphPool(torch.cuda, torch.cuda.CUDAGraph)

    def add_matmul(self, total: Tensor, a: Tensor, b: Tensor, alpha: float = 1, *, overwrite: bool = False) -> None:
        if total.dtype == torch.float32 and a.dtype == b.dtype != torch.float32 and a.numel() and _has_flash():
            torch.addmm(total, a, b, out_dtype=torch.float32, beta=0 if overwrite else 1, alpha=alpha, out=total)
        else:
            super().add_matmul(total, a, b, alpha, overwrite=overwrite)

    def adamw(self, runs: Sequence[Buffers], settings: Hyperparameters, grad_scale: Tensor) -> None:
        _triton_kernels().adamw(runs, settings, grad_scale)

    def copy_all(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        if targets:
            torch._foreach_copy_(list(targets), list(sources))

    def scaled_matmul(self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
        if self._within_limits("torch._scaled_mm", None if _has_fp8_products() else "a GPU below capability 8.9"):
            return self._aligned_scaled_matmul(a, a_scale, b, b_scale, dtype)
        return super().scaled_matmul(a, a_scale, b, b_scale, dtype)

    def grouped_matmul(self, rows: Tensor, matrices: Tensor, groups: Groups) -> Tensor:
        if not _suits_grouped_products(rows, matrices.shape[1:]):
            return super().grouped_matmul(rows, matrices, groups)
        return torch._grouped_mm(rows.contiguous(), matrices, groups.ends(torch.int32))

    def add_grouped_products(
        self, totals: Tensor, left: Tensor, right: Tensor, groups: Groups, *, overwrite: bool = False
    ) -> None:
        if left.dtype == torch.float32 or not (left.numel() and totals.is_contiguous() and _has_flash()):
            return super().add_grouped_products(totals, left, right, groups, overwrite=overwrite)
        return _triton_kernels("cuda_experts").add_grouped_products(
            totals, left, right, groups.ends(torch.int32), overwrite
        )

    def _row_moves(self, rows: Tensor) -> tuple[Move, Move]:
        kernels = _triton_kernels("cuda_experts")
        return (kernels.spread, kernels.collect) if rows.numel() else super()._row_moves(rows)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        if not (rule.is_windowed(key.size(2)) and _suits_flash_operator(query, value, rule)):
            return super().attention(query, key, value, rule)
        inputs = [tensor.transpose(1, 2) for tensor in (query, key, value)]
        return _flash_operator(inputs, None, query.size(2), key.size(2), rule)[0].transpose(1, 2)

    def _fit_for_flash(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        return query, key, value  # cuDNN's kernel and the memory-efficient one take narrower values as they are.

    def _flash_attention(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        is_plain = key.size(3) == value.size(3) and not rule.needs_mask(query.size(2), key.size(2))
        if not (is_plain and _suits_flash(query, value)):
            # The memory-efficient kernel takes these cases, but not grouped queries.
            key, value = _ungrouped(query, key, value)
        return super()._flash_attention(query, key, value, rule)

    def packed_attention(
        self, query: Tensor, key: Tensor, value: Tensor, sizes: Sequence[int], edges: Tensor, rule: AttentionRule
    ) -> Tensor:
        if not _suits_flash_operator(query, value, rule):
            return super().packed_attention(query, key, value, sizes, edges, rule)
        longest, may_have_empty = max(sizes), 0 in sizes or edges.size(0) - 1 > len(sizes)  # Edges may be padded.
        output = cuda_varlen.attend(query, key, value, edges, longest, rule, may_have_empty=may_have_empty)
        return _flash_operator([query, key, value], edges, longest, longest, rule)[0] if output is None else output

    def packed_attention_with_sinks(
        self, query: Tensor, key: Tensor, value: Tensor, sizes: Sequence[int], edges: Tensor, rule: AttentionRule
    ) -> Tensor:
        if not (rule.suits_fused_blocks and _suits_flash_operator(query, value, rule)):
            return super().packed_attention_with_sinks(query, key, value, sizes, edges, rule)
        longest = max(sizes)

        def forward(*inputs: Tensor) -> tuple[Tensor, Tensor]:
            output, log_sum = _flash_operator(list(inputs), edges, longest, longest, rule)
            return output, log_sum.t()  # It comes as [head, token].

        def backward(grad: Tensor, inputs: Sequence[Tensor], output: Tensor, log_sum: Tensor) -> Sequence[Tensor]:
            return _flash_backward([grad, *inputs, output], log_sum.t(), (edges, edges, longest, longest), rule)

        kernel = sinks.Kernel(forward, backward, contextlib.nullcontext)
        return sinks.WithSinks.apply(query, key, value, rule.sinks, kernel)

    def attend_to_cache(
        self, query: Tensor, keys: Tensor, values: Tensor, columns: Columns, rule: AttentionRule
    ) -> Tensor:
        if self.skips_unseen_columns(query.dtype):
            kernels = _triton_kernels("cuda_decoding")
            if query.size(2) <= kernels.MAX_HEADS and max(keys.size(3), values.size(3)) <= kernels.MAX_WIDTH:
                return kernels.attend(query, keys, values, columns.positions, rule)
        return super().attend_to_cache(query, keys, values, columns, rule)

    def skips_unseen_columns(self, dtype: torch.dtype) -> bool:
        return dtype != torch.float32 and _has_flash()

    def gumbel_noise(self, keys: Tensor, width: int) -> Tensor:
        return _triton_kernels("cuda_decoding").gumbel(keys, width)

    def delta_rule(self, inputs: DeltaInputs, documents: Documents | None) -> tuple[Tensor, Tensor]:
        return fla_kernels.delta_rule(inputs, documents) or super().delta_rule(inputs, documents)

    def attention_block(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> tuple[Tensor, Tensor]:
        if not (rule.suits_fused_blocks and _suits_flash_operator(query, value, rule)):
            return super().attention_block(query, key, value, rule)
        inputs = [tensor.transpose(1, 2) for tensor in (query, key, value)]
        output, log_sum = _flash_operator(inputs, None, query.size(2), key.size(2), rule)
        return output.transpose(1, 2), log_sum

    def attention_block_backward(
        self, grad: Tensor, inputs: Sequence[Tensor], output: Tensor, log_sum: Tensor, rule: AttentionRule
    ) -> Sequence[Tensor]:
        query, key, value = inputs
        if not (rule.suits_fused_blocks and _suits_flash_operator(query, value, rule)):
            return super().attention_block_backward(grad, inputs, output, log_sum, rule)
        tensors = [each.transpose(1, 2) for each in equally_wide(grad, *inputs, output)]
        grads = _flash_backward(tensors, log_sum, (None, None, query.size(2), key.size(2)), rule)
        return [each.transpose(1, 2)[..., : like.size(3)] for each, like in zip(grads, inputs, strict=True)]

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
        if not cos.shape == sin.shape == (x.size(0), 1, 1, x.size(3)):  # The kernel cannot broadcast.
            return super().rotary(x, cos, sin, interleaved=interleaved)
        return _triton_kernels().Rotary.apply(x, cos, sin, interleaved)

    def split_qkv(self, mixed: Tensor, norms: HeadNorms | None, angles: Angles | None) -> Sequence[Tensor]:
        length, _, _, _, width = mixed.shape
        norms_fit = not norms or norms.query.shape == norms.key.shape == (width,)
        angles_fit = not angles or angles.cos.shape == angles.sin.shape == (length, 1, 1, width)
        if not (mixed.numel() and norms_fit and angles_fit) or width % 2 or (angles and angles.interleaved):
            return super().split_qkv(mixed, norms, angles)
        (*gains, eps), tables = norms or (None, None, 0), angles[:2] if angles else (None, None)
        return _triton_kernels("cuda_qkv").SplitQKV.apply(mixed, *gains, *tables, float(eps))

    def swiglu(self, gate_and_up: Tensor) -> Tensor:
        if not gate_and_up.numel():  # An expert without tokens.
            return super().swiglu(gate_and_up)
        return _triton_kernels().SwiGLU.apply(gate_and_up.contiguous(), None)

    def weighted_swiglu(self, gate_and_up: Tensor, weights: Tensor) -> Tensor:
        if not gate_and_up.numel() or weights.shape != gate_and_up.shape[:-1]:
            return super().weighted_swiglu(gate_and_up, weights)
        return _triton_kernels().SwiGLU.apply(gate_and_up.contiguous(), weights.contiguous())

    def swiglu_backward(self, gate_and_up: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        if not gate_and_up.numel():
            return super().swiglu_backward(gate_and_up, grad)
        return _triton_kernels().swiglu_backward(gate_and_up.contiguous(), grad.contiguous())

    def add_rms_norm(self, x: Tensor, branch: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        kernels = _triton_kernels("cuda_norm")
        is_alike = branch is None or (branch.dtype, branch.shape) == (x.dtype, x.shape)
        fits = weight.shape == x.shape[-1:] and x.size(-1) * max(x.itemsize, weight.itemsize) <= kernels.MAX_ROW_BYTES
        if not (x.numel() and is_alike and fits):
            return super().add_rms_norm(x, branch, weight, eps)
        return kernels.AddRMSNorm.apply(x, branch, weight, eps)


@functools.cache
def _triton_kernels(module: str = "cuda_kernels") -> Any:
    return importlib.import_module(f"mindspeed_llm.device.{module}")  # Not every torch comes with Triton.


def _flash_operator(
    inputs: list[Tensor], edges: Tensor | None, queries: int, keys: int, rule: AttentionRule
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. Torch's public functions leave out its window, dropout or packed sequences."""
    query, key, value = (each if each.stride(-1) == 1 else each.contiguous() for each in equally_wide(*inputs))
    output, log_sum, *_ = torch.ops.aten._flash_attention_forward(
        query, key, value, edges, edges, queries, keys, rule.dropout, rule.causal, False, **_flash_options(rule)
    )
    return output[..., : inputs[2].size(-1)], log_sum


def _flash_backward(
    tensors: Sequence[Tensor],
    log_sum: Tensor,
    sizes: tuple[Tensor | None, Tensor | None, int, int],
    rule: AttentionRule,
) -> Sequence[Tensor]:
    """`tensors` are the output's gradient, the three inputs and the output."""
    no_dropout = [log_sum.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ())]
    dense = [each.contiguous() for each in (*tensors, log_sum)]
    return torch.ops.aten._flash_attention_backward(
        *dense, *sizes, 0.0, rule.causal, *no_dropout, **_flash_options(rule)
    )


def _flash_options(rule: AttentionRule) -> dict[str, Any]:
    window = {} if rule.window is None else {"window_size_left": rule.window, "window_size_right": 0}
    return {"scale": rule.scale, **window}


@functools.cache
def _compiled(function: Callable[..., Any]) -> Any:
    return torch.compile(function, dynamic=True)  # Lengths change from batch to batch.


def _capability() -> tuple[int, int]:
    return torch.cuda.get_device_capability()


@functools.cache
def _has_flash() -> bool:
    return _capability() >= (8, 0)


def _has_fp8_products() -> bool:
    return _capability() >= (8, 9)


def _suits_flash(query: Tensor, value: Tensor) -> bool:
    width = max(query.size(-1), value.size(-1))
    return query.dtype != torch.float32 and width <= 256 and width % 8 == 0 and _has_flash()


def _suits_flash_operator(query: Tensor, value: Tensor, rule: AttentionRule) -> bool:
    return _suits_flash(query, value) and rule.visible is None and not rule.changes_scores


@functools.cache
def _has_grouped_products() -> bool:
    return _capability()[0] in (9, 10)  # Elsewhere torch loops, and waits for the sizes.


def _suits_grouped_products(rows: Tensor, widths: Sequence[int]) -> bool:
    is_aligned = all(width % 8 == 0 for width in widths)
    return rows.dtype == torch.bfloat16 and len(rows) > 0 and is_aligned and _has_grouped_products()


def _ungrouped(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    if (repeats := query.size(1) // key.size(1)) == 1:
        return key, value
    return key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)


DEVICE = Cuda()
