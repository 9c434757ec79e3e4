"""Whole training steps, with no recomputation."""

import os
import statistics
from dataclasses import replace
from functools import partial

import torch

from mindspeed_llm import device
from mindspeed_llm.cluster.host import cores
from works import peers
from works.measuring import OURS, RANK, Cases, Figures, Setup, median_seconds, metrics_of, training_flops

BATCH, MICRO_BATCHES = 2, 8


def ours(setup: Setup, *flags: object, rows: int = BATCH, micro_batches: int = 1) -> Figures:
    """Through the real command, so it includes fetching the batch, clipping, and fp32 master weights."""
    sizes = "--seq-length", setup.sequence, "--micro-batch-size", rows, "--global-batch-size", rows * micro_batches
    data = "--mock-data", "--split", "100,0,0", "--train-iters", 1 + setup.repeats
    steps = metrics_of("pretrain", *setup.flags, *sizes, *data, "--lr", 1e-4, *flags)
    seconds = statistics.median(step["tokens"] / step["tokens_per_s"] for step in steps[1:])
    return _figures(setup, seconds, rows * micro_batches, steps[-1]["peak_memory_mib"], "--lora-r" in flags)


def megatron(setup: Setup) -> Figures:
    peers.widen_products(setup)
    return ours(setup, "--no-fast-path")


def transformers(setup: Setup, *, adapters: bool = False, four_bits: bool = False, compiled: bool = False) -> Figures:
    base = peers.load(setup, four_bits=four_bits)
    model = (peers.with_adapters(base, setup.dtype) if adapters else base).train()
    if compiled:
        peers.compile_layers_and_loss(base)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-4, fused=True)
    tokens = torch.randint(model.config.vocab_size, (BATCH, setup.sequence), device=device.current().torch_device())

    def work() -> None:
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return _figures(setup, median_seconds(work, setup.repeats), BATCH, device.current().peak_memory_mib(), adapters)


def _figures(setup: Setup, seconds: float, rows: int, mib: float, adapters: bool) -> Figures:
    tokens = rows * setup.sequence
    return Figures(
        seconds, tokens, training_flops(setup.model, [setup.sequence] * rows, tokens, adapters=adapters), mib
    )


def _on_ranks(ranks: int, setup: Setup, *flags: object, **sizes: int) -> Figures:
    """A core or an accelerator for each."""
    share = ranks
    if device.current().name == "cpu":
        share = ranks / cores()
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:ranks])
    return replace(ours(setup, "--nproc", ranks, *flags, **sizes), machine_share=share)


def _data_parallel(ranks: int, setup: Setup) -> Figures:
    sharded = ("--use-distributed-optimizer", "--overlap-grad-reduce") if ranks > 1 else ()
    return _on_ranks(ranks, setup, *sharded, micro_batches=ranks)


def _pipelined(ranks: int, setup: Setup) -> Figures:
    """The usual step's tokens, in shorter sequences."""
    stages = ("--pipeline-model-parallel-size", ranks, "--balance-stages") if ranks > 1 else ()
    shorter = replace(setup, sequence=BATCH * setup.sequence // MICRO_BATCHES)
    return _on_ranks(ranks, shorter, *stages, rows=1, micro_batches=MICRO_BATCHES)


def _eager_and_compiled(name: str, **options: bool) -> Cases:
    return {
        name: partial(transformers, **options),
        f"{name}, compiled": partial(transformers, **options, compiled=True),
    }


WORKS: dict[str, Cases] = {
    "step": {OURS: ours, **_eager_and_compiled("transformers"), "Megatron (--no-fast-path)": megatron},
    "lora": {OURS: lambda setup: ours(setup, "--lora-r", RANK), **_eager_and_compiled("PEFT", adapters=True)},
    "qlora": {
        OURS: lambda setup: ours(setup, "--lora-r", RANK, "--qlora"),
        **_eager_and_compiled("PEFT + bitsandbytes", adapters=True, four_bits=True),
    },
    "dp2": {"Two ranks": partial(_data_parallel, 2), "One rank": partial(_data_parallel, 1)},
    "pp2": {"Two stages": partial(_pipelined, 2), "One stage": partial(_pipelined, 1)},
}
