"""Which tests are quick, and which of the others CI leaves to a sweep."""

import re
from pathlib import Path

import pytest

from tests.support.families import BY_NAME, CONFIGS

# Nearly every test in these starts several runs.
SLOW_FILES = [
    "accelerator",
    "adapter_features",
    "adaptor",
    "batch_change",
    "benchmarks",
    "best_and_interrupts",
    "collectives",
    "compare",
    "context_parallel",
    "cuda_compiling",
    "distillation",
    "experts",
    "export",
    "family_adapters",
    "finetune_layouts",
    "fsdp",
    "graphs",
    "grpo",
    "harness",
    "hosts",
    "hub",
    "layouts",
    "libraries",
    "lora_plus",
    "memory_flags",
    "micro_batches",
    "mixes",
    "multi_token",
    "muon",
    "named_families",
    "new_tokens",
    "npu",
    "optimizer",
    "overlaps",
    "persistent_tensors",
    "preferences",
    "python_training",
    "quantized_releases",
    "references",
    "released",
    "resume",
    "rollouts",
    "router_losses",
    "saving",
    "sharded_state",
    "sparse_attention",
    "start_up",
    "stock_programs",
    "their_checkpoints",
    "their_models",
    "their_path",
    "trace",
    "trackers",
]


def mark(items):
    """The sweep is what sweep.txt lists, and each long case that only combines again what earlier cases have."""
    seen, listed = set(), _listed_sweeps()
    for item in sorted(items, key=lambda each: each.get_closest_marker("long") is not None):
        covered = set(_covered_by(item))
        if listed.fullmatch(f"{item.path.name}::{item.name}"):
            item.add_marker(pytest.mark.sweep)
            # Another case takes its place only to keep a family or a flag in CI.
            seen |= {each for each in covered if isinstance(each, tuple)}
        if item.get_closest_marker("sweep"):
            continue
        if item.get_closest_marker("long") and covered <= seen:
            item.add_marker(pytest.mark.sweep)
        if not item.get_closest_marker("long") and item.path.stem.removeprefix("test_") not in SLOW_FILES:
            item.add_marker(pytest.mark.quick)
        seen |= covered


def _listed_sweeps():
    lines = (Path(__file__).parents[1] / "sweep.txt").read_text().splitlines()
    return re.compile("|".join(re.escape(line).replace(r"\*", ".*") for line in lines if not line.startswith("#")))


def _covered_by(item):
    """A family, or a flag with its values, counts for the whole suite. Any other value counts for its own test."""
    yield (test := (item.path.name, item.originalname))
    for name, value in item.callspec.params.items() if hasattr(item, "callspec") else ():
        if isinstance(value, tuple) and str(value[:1]).startswith(("('--", "()")):
            yield from f" {' '.join(map(str, value))}".split(" --")
        elif isinstance(value, str) and value in CONFIGS | BY_NAME:
            yield value
        elif name != "ranks":
            yield test, name, repr(value)
