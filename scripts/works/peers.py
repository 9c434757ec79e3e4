"""The peers, with their best settings."""

import dataclasses
import functools
import importlib
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only

from mindspeed_llm import device
from works.jobs import BATCH, RANK, Job
from works.measuring import Setup
from works.samples import short_samples

_FLASH = "_scaled_dot_product_flash_attention_for_cpu"
_BLOCK_ELEMENTS = 2**23
_NO_LABEL = -100
_FEW_ROWS = 4  # Up to here, torch's own product is the faster.


class _LinearForOneText(torch.nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if x.size(1) == 1 and self.bias is None:
            return device.current().few_rows_linear(x[0], self.weight)[None]
        wide = device.current().product_dtype(x.dtype)
        return F.linear(x.to(wide), self.weight.to(wide), None if self.bias is None else self.bias.to(wide)).type_as(x)


def load_for_decoding(setup: Setup, batch: int, *, compiled: bool) -> Any:
    """With one text on a CPU, the linears multiply as ours do. Replaced kernels would slow every token."""
    if batch > 1 or not setup.widens_peers or device.current().name != "cpu":
        return load(setup).eval()
    model = load(replace(setup, widens_peers=False)).eval()
    for module in () if compiled else model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = _LinearForOneText
    return model


def import_bitsandbytes() -> ModuleType:
    """On some CPUs, a plain import would download and run a kernel."""
    sys.modules["kernels"] = None
    try:
        return importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]


def load(setup: Setup, *, four_bits: bool = False) -> Any:
    widen_products(setup)
    import_bitsandbytes()
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    if not four_bits:
        return AutoModelForCausalLM.from_pretrained(setup.model, dtype=setup.dtype).to(device.current().torch_device())
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=setup.dtype)
    options = {"quantization_config": nf4, "use_kernels": False, "device_map": {"": device.current().torch_device()}}
    model = AutoModelForCausalLM.from_pretrained(setup.model, dtype=setup.dtype, **options)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # Or one evaluation would zero all later gradients.
    return model


def lora_config() -> Any:
    """Our defaults."""
    from peft import LoraConfig

    return LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")


def with_adapters(model: Any, dtype: torch.dtype, **options: object) -> Any:
    """In the base's type, as TRL has them. PEFT's default, fp32, is slower and keeps a copy of each input."""
    from peft import get_peft_model

    adapted = get_peft_model(model, dataclasses.replace(lora_config(), **options))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    return adapted


def compile_layers_and_loss(model: Any) -> None:
    """The layers share their code, so this takes a fraction of the time that the whole model would."""
    for layer in model.model.layers:
        layer.compile()
    model.loss_function = torch.compile(model.loss_function)


def use_liger(model: torch.nn.Module) -> None:
    """Its norm, rotary, SwiGLU, and head fused with the loss."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(model=model)


def batch_of(job: Job, sequence: int, words: int, where: torch.device) -> dict[str, Tensor]:
    """Short samples are one padded batch, since transformers packs them only with flash-attn."""
    if not job.short_samples:
        tokens = torch.randint(words, (BATCH, sequence)).to(where)
        return {"input_ids": tokens, "labels": tokens}

    def padded(rows: list[list[int]], padding: int) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=padding).to(where)

    samples = short_samples()
    return {
        "input_ids": padded([prompt + answer for prompt, answer in samples], 0),
        "attention_mask": padded([[1] * len(prompt + answer) for prompt, answer in samples], 0),
        "labels": padded([[_NO_LABEL] * len(prompt) + answer for prompt, answer in samples], _NO_LABEL),
    }


def training_step(model: torch.nn.Module, batch: dict[str, Tensor]) -> Callable[[], None]:
    trained = [each for each in model.train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)

    def step() -> None:
        model(**batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def save_llama(folder: str, **sizes: int) -> None:
    """With random weights."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    with device.current().torch_device():
        config = LlamaConfig(**sizes, tie_word_embeddings=True)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def widen_products(setup: Setup) -> None:
    """Give a peer what we do on a CPU without bf16 instructions, where torch's own products are up to 60 times slower.

    Tensors stay in bf16. The kernels are replaced for the whole process, so compiled code gets them too.
    """
    if _widens(setup):
        _widened_kernels()


def _widens(setup: Setup) -> bool:
    return setup.widens_peers and device.current().product_dtype(setup.dtype) != setup.dtype


@functools.cache
def _widened_kernels() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    kernels = {"mm": _mm, "mm.out": _mm, "addmm": _addmm, "addmm.out": _addmm, "bmm": _in_fp32(torch.bmm)}
    kernels |= {"addmm_": lambda total, *args, **kwargs: _addmm(total, *args, **kwargs, out=total)}
    kernels |= {_FLASH: _flash, f"{_FLASH}_backward": _in_fp32(getattr(torch.ops.aten, f"{_FLASH}_backward"))}
    for name, widened in kernels.items():
        kernel = functools.partial(_choose, torch.library.get_kernel(f"aten::{name}", "CPU"), widened)
        with warnings.catch_warnings(action="ignore"):
            library.impl(name, kernel, "CPU", with_keyset=True)
    return library


def _choose(stock: Any, widened: Callable[..., Any], keys: Any, *args: Any, **kwargs: Any) -> Any:
    is_slow = args[0].dtype == torch.bfloat16 and not (widened is _mm and len(args[0]) <= _FEW_ROWS)
    return widened(*args, **kwargs) if is_slow else stock.call_boxed(keys, *args, **kwargs)


def _mm(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    return _addmm(None, left, right, out=out)


def _addmm(
    base: Tensor | None, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1, out: Tensor | None = None
) -> Tensor:
    """Large matrices are widened a block at a time, so that the peer's memory stays its own."""
    out = left.new_empty(len(left), right.size(1)) if out is None else out.resize_(len(left), right.size(1))
    sizes = [len(left), len(right), right.size(1)]
    steps = [max(1, size) for size in sizes]
    longest = sizes.index(max(sizes))
    steps[longest] = max(256, _BLOCK_ELEMENTS // max(1, sorted(sizes)[1]))
    rows, inner, columns = (
        [slice(start, start + step) for start in range(0, max(1, size), step)]
        for size, step in zip(sizes, steps, strict=True)
    )
    left, right = left if len(rows + inner) > 2 else left.float(), right if len(inner + columns) > 2 else right.float()
    for row in rows:
        for column in columns:
            total = left[row, inner[0]].float() @ right[inner[0], column].float()
            for part in inner[1:]:
                total.addmm_(left[row, part].float(), right[part, column].float())
            if alpha != 1:
                total *= alpha
            if base is not None and beta:
                total.add_(base.expand_as(out)[row, column], alpha=beta)
            out[row, column] = total
    return out


def _flash(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
    output, log_sum = getattr(torch.ops.aten, _FLASH)(*args, **kwargs)
    return output.bfloat16(), log_sum


def _in_fp32(operator: Callable[..., Any]) -> Callable[..., Any]:
    def widened(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
        return tree_map_only(Tensor, Tensor.bfloat16, operator(*args, **kwargs))

    return widened
