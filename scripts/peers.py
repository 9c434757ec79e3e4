"""The peers that the benchmark and the long checks compare with."""

import contextlib
import importlib
import sys
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from mindspeed_llm import device


def load(name: str, dtype: torch.dtype, *, qlora: bool) -> Any:
    """A transformers model for training. With `qlora`, in NF4 and with PEFT's adapters at our default settings."""
    # On some CPUs, importing bitsandbytes would download and run a kernel.
    sys.modules["kernels"] = None
    importlib.import_module("bitsandbytes")
    del sys.modules["kernels"]
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    if not qlora:
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device.current().torch_device()).train()
    from peft import LoraConfig, get_peft_model

    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, quantization_config=nf4, use_kernels=False)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # Or one evaluation would zero all later gradients.
    return get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()


def save_large_llama(folder: str) -> None:
    """Random weights in the shapes of Llama 3.2 1B."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128_256}
    config = LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    with device.current().torch_device():
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def best_products(dtype: torch.dtype, *, enabled: bool = True) -> contextlib.AbstractContextManager:
    return WidenedProducts() if enabled and device.current().product_dtype(dtype) != dtype else contextlib.nullcontext()


class WidenedProducts(TorchDispatchMode):
    """Gives a peer what we do on a CPU without bf16 instructions, where torch's own products are up to 60 times slower.

    Tensors stay in bf16. A product is widened a block of rows at a time, so that the peer's memory stays its own.
    """

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        widened = name in ("mm", "bmm", "baddbmm", "gemm_4bit") or "flash_attention" in name
        if not (widened and args[0].dtype == torch.bfloat16):
            return operator(*args, **kwargs)
        if name == "mm" and not kwargs:
            left, right = args[0], args[1].float()
            result, rows = left.new_empty(len(left), right.size(1)), max(256, 2**23 // max(right.shape))
            for start in range(0, len(left), rows):
                result[start : start + rows] = left[start : start + rows].float() @ right
            return result
        if "out" in kwargs:
            return kwargs["out"].copy_(self.__torch_dispatch__(operator.overloadpacket.default, types, args))
        results = operator(*tree_map_only(torch.Tensor, _widened, args), **kwargs)
        if name.endswith("for_cpu"):  # The second result is a log-sum-exp, which is always fp32.
            return results[0].bfloat16(), results[1]
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, results)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor
