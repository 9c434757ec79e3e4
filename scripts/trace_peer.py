"""Trace a bf16 step of transformers, PEFT or PEFT + bitsandbytes, and print the `trace` of `plan --trace --json`."""

import argparse
import json
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from works import peers
from works.jobs import TRACED, Job

from mindspeed_llm.device.tracing.cuda import stand_in_for_cuda_kernels
from mindspeed_llm.device.tracing.meter import META, METER
from mindspeed_llm.device.tracing.step import Figures
from mindspeed_llm.device.tracing.traced import show_new_tensors

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# As in our own trace: they allocate the optimizer's state, and fill caches.
WARM_UP_STEPS = 2


def trace(job: Job, model: str, sequence: int) -> Figures:
    """Changes torch for the rest of the process."""
    bitsandbytes = peers.import_bitsandbytes()
    from transformers import AutoConfig, AutoModelForCausalLM

    stand_in_for_cuda_kernels()
    show_new_tensors()
    histc = torch.histc  # Transformers counts experts' tokens with it, in integers, which only CUDA's takes.
    torch.histc = lambda values, **options: histc(values.float(), **options)
    with METER:
        with META:
            base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model), dtype=torch.bfloat16)
        if job.four_bits:
            quantize(base, bitsandbytes)
        options: dict[str, object] = {"use_dora": job.dora}
        if job.new_tokens:
            options["trainable_token_indices"] = list(
                range(base.config.vocab_size - job.new_tokens, base.config.vocab_size)
            )
        trained = peers.with_adapters(base, torch.bfloat16, **options).to(META) if job.adapters else base
        step = peers.training_step(trained, peers.batch_of(job, sequence, base.config.vocab_size, META))
        for _ in range(WARM_UP_STEPS):
            step()
        METER.begin_step()
        step()
        cost = METER.end_step()
    return cost.figures(sum(each.numel() for each in trained.parameters() if each.requires_grad))


def quantize(model: "PreTrainedModel", bitsandbytes: ModuleType) -> None:
    """What `from_pretrained` does under `load_in_4bit`, which it cannot do without weights."""
    layers = model.model.layers
    for name in [name for name, module in layers.named_modules() if isinstance(module, torch.nn.Linear)]:
        dense = layers.get_submodule(name)
        options = {"quant_type": "nf4", "compress_statistics": False}
        codes, state = bitsandbytes.functional.quantize_4bit(dense.weight.detach(), **options)
        packed = bitsandbytes.nn.Linear4bit(
            dense.in_features, dense.out_features, bias=False, compute_dtype=torch.bfloat16, device=META, **options
        )
        packed.weight = bitsandbytes.nn.Params4bit(codes, quant_state=state, bnb_quantized=True, **options)
        packed.bias = dense.bias
        layers.set_submodule(name, packed)
    model.is_loaded_in_4bit = True  # PEFT chooses its layers by this.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=list(TRACED))
    parser.add_argument("model", help="only its config.json is read")
    parser.add_argument("sequence", type=int, help="tokens in each of the step's two sequences")
    options = parser.parse_args()
    print(json.dumps(trace(TRACED[options.work], options.model, options.sequence)))


if __name__ == "__main__":
    main()
