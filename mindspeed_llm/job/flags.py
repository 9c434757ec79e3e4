"""The commands, and the flags that are read before Megatron is imported. Imports nothing heavy."""

import argparse
import os
from collections.abc import Sequence
from typing import NoReturn

from mindspeed_llm.errors import UserError
from mindspeed_llm.job.entries import Entry
from mindspeed_llm.job.options import ExportOptions, LaunchOptions
from mindspeed_llm.job.parsing import parse

COMMANDS = {
    "pretrain": "train a model to predict the next token of your text",
    "finetune": "train a model on answers or preferences: in full, with LoRA or with QLoRA",
    "evaluate": "measure loss and perplexity on text or answers, or scores on benchmarks",
    "generate": "continue prompts as plain text",
    "chat": "talk to a model through its chat template",
    "compare": "set a fine-tune beside its base on held-out records: their losses, and their answers",
    "export": "write a checkpoint as a Hugging Face model, or a PEFT adapter",
    "convert": "turn a Hugging Face model into MindSpeed-LLM's checkpoint, or back, as convert_ckpt_v2.py does",
    "plan": "check a job as its start would, and size its memory; needs no device, weights or data",
    "preprocess": "tokenise data ahead of time, and show what would be trained",
    "report": "draw runs' metrics side by side, as one HTML page",
    "doctor": "check the installation, and with --self-test the device's kernels",
    "patches": "list each patch to Megatron, and its state",
}

_FSDP = ("--use-torch-fsdp2", "--use-megatron-fsdp")


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str | None = None, *, usage: str | None = None, epilog: str | None = None) -> None:
        super().__init__(
            prog=f"mindspeed-llm {command or ''}".strip(),
            description=f"{COMMANDS[command]}." if command else None,
            usage=usage,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter if "\n" in (epilog or "") else argparse.HelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def export_parser() -> Parser:
    parser = Parser("export")
    ExportOptions.add_to(parser)
    LaunchOptions.add_to(parser, only=("config", "verbose"))
    return parser


def prepare_process(entries: Sequence[Entry]) -> LaunchOptions:
    """Reads what concerns the process, and sets what a driver reads only once."""
    parser = Parser()
    LaunchOptions.add_to(parser)
    for flag in _FSDP:
        parser.add_argument(flag, action="store_true")
    own = [each for each in entries if each.flag in parser._option_string_actions]
    values = parse("", own, parser).namespace()
    has_one_queue = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "1") == "1"
    if (values.use_torch_fsdp2 or values.use_megatron_fsdp) and has_one_queue:
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "8"  # FSDP overlaps on several.
    return LaunchOptions.of(values)
