"""The parser of a command that builds a model: Megatron's flags, and ours."""

import functools
from argparse import ArgumentParser
from dataclasses import asdict

from megatron.training.arguments import add_megatron_arguments

from mindspeed_llm.config import Traits
from mindspeed_llm.job import options
from mindspeed_llm.job.config import JobConfig
from mindspeed_llm.options import step_or_best

# Arguments that only a model's config or a checkpoint sets.
_WITHOUT_FLAGS = asdict(Traits()) | {
    "attention_output_bias": False,
    "softmax_scale": None,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
# Arguments that only another program's flags set.
_WITHOUT_FLAGS |= dict.fromkeys(("prompt_type", "append_eod", "ignored_keys", "moe_tp_extend_ep", "history_turns"))


@functools.cache
def _megatrons() -> ArgumentParser:
    """Slow: Megatron parses its own source for each flag's help."""
    parser = add_megatron_arguments(ArgumentParser(add_help=False))
    step = parser._option_string_actions["--ckpt-step"]
    step.type, step.help = step_or_best, "the iteration of --load to take, or `best` (default: the newest)"
    return parser


def model_parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(f"mindspeed-llm {command}", parents=[_megatrons()], allow_abbrev=False)
    for group in (*options.FOR_TEXT, *options.BY_COMMAND.get(command, ())):
        group.add_to(parser)
    declared = {action.dest for action in parser._actions}
    for group in options.FOR_SAMPLES:  # An objective may adopt a flag of Megatron's, or of decoding.
        group.add_to(parser, only=set(group.names()) - declared)
    parser.set_defaults(**_WITHOUT_FLAGS)
    return parser


@functools.cache
def default_config() -> JobConfig:
    """With nothing given."""
    return JobConfig("load", model_parser("load"))
