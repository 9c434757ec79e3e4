"""The CPU, with gloo between ranks."""

import functools
import platform
import resource
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from mindspeed_llm.device import cpu_as_cuda, cpu_attention, cpu_kernels, noise
from mindspeed_llm.device.attention_rule import AttentionRule
from mindspeed_llm.device.base import Device, equally_wide

_FEW_ROWS = 3  # Up to here, widening a 16-bit weight costs more than it saves.
_FEW_KEYS = 384  # Below this, AVX-512's bf16 products take longer to set up than they save.
_WIDENED_AT_ONCE = 2**21  # Elements that stay in the cache until their product.


class Cpu(Device):
    name = "cpu"
    distributed_backend = "gloo"
    compiles_small_functions = False
    runs_cuda_extensions = False
    data_workers = 0
    piece_bytes = 4 * 2**20

    def is_available(self) -> bool:
        return True

    def max_local_ranks(self) -> None:
        return None

    def describe(self) -> str:
        cpuinfo = Path("/proc/cpuinfo")
        lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
        names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        return next(names, platform.processor() or platform.machine())

    def kernels(self) -> dict[str, str]:
        return super().kernels() | {
            "attention": "torch's flash kernel, or products over tiles",
            "attention block": "torch's flash kernel",
            **dict.fromkeys(("RMSNorm", "SwiGLU", "rotary"), "ours, in PyTorch"),
        }

    def _prepare(self) -> None:
        cpu_as_cuda.install(lambda: int(self.peak_memory_mib() * 2**20))

    def torch_device(self) -> torch.device:
        return torch.device("cpu")

    def set_rng_state(self, state: Tensor) -> None:
        torch.set_rng_state(state)

    def peak_memory_mib(self) -> float:
        """The process's peak resident size."""
        status = Path("/proc/self/status")
        if status.exists():  # On Linux getrusage would count the parent's peak too.
            return next(int(line.split()[1]) for line in status.read_text().splitlines() if "VmHWM" in line) / 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 1024)

    def product_dtype(self, dtype: torch.dtype) -> torch.dtype:
        # Without instructions for 16-bit products, widening first is several times faster and rounds no more.
        if dtype == torch.float16 or (dtype == torch.bfloat16 and not _multiplies_bf16()):
            return torch.float32
        return dtype

    def attention_dtype(self, key: Tensor) -> torch.dtype:
        if key.dtype == torch.bfloat16 and key.size(2) < _FEW_KEYS and _is_x86():
            return self.product_dtype(key.dtype) if torch.cpu._is_amx_tile_supported() else torch.float32
        return super().attention_dtype(key)

    def few_rows_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        if x.dtype == torch.float32:
            return cpu_kernels.weight_first_linear(x, weight)
        if len(x) == 1 and _is_x86():
            return cpu_kernels.one_row_linear(x, weight)
        if len(x) <= _FEW_ROWS or self.product_dtype(x.dtype) == x.dtype:
            return super().few_rows_linear(x, weight)
        wide, blocks = x.float(), weight.split(64 * max(1, _WIDENED_AT_ONCE // (64 * weight.size(1))))
        parts = [cpu_kernels.weight_first_linear(wide, block.float()) for block in blocks]
        return (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).type_as(x)

    def _flash_attention(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        if not rule.needs_mask(query.size(2), key.size(2)):
            causal = rule.causal and query.size(2) > 1
            if causal and cpu_attention.suits_tiles(query.size(2)):
                return cpu_attention.TiledCausalAttention.apply(query, key, value, rule.scale)
            if self.attention_dtype(key) != query.dtype:
                return cpu_attention.WidenedFlashAttention.apply(query, key, value, causal, rule.scale)
        return super()._flash_attention(query, key, value, rule)

    def attention_block(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> tuple[Tensor, Tensor]:
        if not _suits_flash_block(query, key, rule):
            return super().attention_block(query, key, value, rule)
        output, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *self._for_flash_block(query, key, value), 0.0, rule.causal, scale=rule.scale
        )
        return output[..., : value.size(3)], log_sum

    def attention_block_backward(
        self, grad: Tensor, inputs: Sequence[Tensor], output: Tensor, log_sum: Tensor, rule: AttentionRule
    ) -> Sequence[Tensor]:
        if not _suits_flash_block(inputs[0], inputs[1], rule):
            return super().attention_block_backward(grad, inputs, output, log_sum, rule)
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *self._for_flash_block(grad, *inputs, output), log_sum.contiguous(), 0.0, rule.causal, scale=rule.scale
        )
        return [each[..., : like.size(3)] for each, like in zip(grads, inputs, strict=True)]

    def _for_flash_block(self, *tensors: Tensor) -> list[Tensor]:
        # The raw operator silently misreads a last dimension that is not contiguous.
        return [each.to(self.product_dtype(each.dtype)).contiguous() for each in equally_wide(*tensors)]

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if torch.is_inference_mode_enabled():  # Ours only saves memory for backward.
            return super().rms_norm(x, weight, eps)
        return cpu_kernels.RMSNorm.apply(x, weight, eps)

    def gumbel_noise(self, keys: Tensor, width: int) -> Tensor:
        return noise.gumbel_on_the_host(keys, width)

    def l2_norm(self, tensors: Sequence[Tensor]) -> Tensor:
        return cpu_kernels.l2_norm(tensors)


def _suits_flash_block(query: Tensor, key: Tensor, rule: AttentionRule) -> bool:
    is_top_left = not rule.causal or query.size(2) == key.size(2)
    return rule.suits_fused_blocks and is_top_left and not rule.needs_mask(query.size(2), key.size(2))


@functools.cache
def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


@functools.cache
def _multiplies_bf16() -> bool:
    if _is_x86():
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


DEVICE = Cpu()
