"""Checks that run inside Megatron's process groups."""

import contextlib

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig

from tests.support.forking import fork_ranks


def on_ranks(function, tensor=1, context=1):
    """Run a function that asserts things inside Megatron's process groups."""

    def run():
        dist.init_process_group("gloo")
        parallel_state.initialize_model_parallel(tensor, context_parallel_size=context)
        torch.manual_seed(0)
        tensor_parallel.model_parallel_cuda_manual_seed(7)
        function()
        dist.barrier()

    outcome = fork_ranks(run, tensor * context)
    assert outcome.status == 0, outcome.stderr


def config(**settings):
    """A small config for this rank. Our settings are plain attributes."""
    fields = TransformerConfig.__dataclass_fields__
    defaults = {
        "num_layers": 1,
        "hidden_size": 16,
        "num_attention_heads": 2,
        "hidden_dropout": 0,
        "attention_dropout": 0,
    }
    defaults["tensor_model_parallel_size"] = parallel_state.get_tensor_model_parallel_world_size()
    result = TransformerConfig(**defaults | {name: value for name, value in settings.items() if name in fields})
    vars(result).update({name: value for name, value in settings.items() if name not in fields})
    return result


def my_shard(tensor, dim=0):
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def from_all_ranks(tensor):
    gathered = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, tensor.detach().contiguous())
    return gathered


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def relative_error(actual, expected):
    return float((actual.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm())


@contextlib.contextmanager
def counting_collectives():
    """Yields a list that afterwards holds the name of each collective that ran."""
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names.extend(event.name for event in profile.events() if event.name.startswith("c10d::") and not _nested(event))


def _nested(event):
    parent = event.cpu_parent
    return parent is not None and (parent.name.startswith("c10d::") or _nested(parent))
