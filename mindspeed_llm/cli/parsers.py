"""What `--help` shows, and the parsers of the small commands. Imports nothing heavy."""

import argparse

from mindspeed_llm.compat.parsing import add_mindspeed_flags
from mindspeed_llm.job import options
from mindspeed_llm.job.flags import Parser
from mindspeed_llm.job.options import LaunchOptions, RunOptions, SampleOptions
from mindspeed_llm.objectives import OBJECTIVES
from mindspeed_llm.options import Options, positive

_MINDSPEEDS_IN_PREPROCESS = (
    *("--handler-name", "--tokenizer-name-or-path", "--prompt-type", "--prompt-type-path", "--enable-thinking"),
    *("--append-eod", "--neat-pack"),
)

_TRAINING = """\
  --train-iters N              how many steps to train for, in place of --epochs
  --save DIR, --save-interval N
                               where and how often to save; a checkpoint found there is resumed
  --async-save                 write checkpoints while training goes on
  --load DIR [--finetune]      continue from a checkpoint [or start a new run from its weights]
  --global-batch-size N        sequences per step
  --lr X                       peak learning rate (the default suits the kind of run, and is printed)
  --split A,B,C                shares for training, validation and test (default: 99,1,0)
  --valid-data-path PATH...    validate on these files, and train on all of --data-path
  --eval-interval N            steps between validations (default: only at the end)
  --tensorboard-dir DIR
"""
_TEMPLATE = "  --chat-template FILE         a Jinja template, in place of the tokenizer's\n"
_MEGATRON_FLAGS = {
    "pretrain": _TRAINING,
    "finetune": _TRAINING + _TEMPLATE,
    "evaluate": "  --load DIR                   a checkpoint to evaluate\n" + _TEMPLATE,
}

_EPILOG = """\
Every Megatron flag keeps its name and meaning. The most used:
  --data-path PATH...          JSON, Parquet, Arrow, CSV or text files, folders, hub names or .bin/.idx prefixes
{flags}\
  --seq-length N               tokens per sequence (default: 2048, or the model's limit if lower)
  --micro-batch-size N         sequences per forward pass (default: 1; samples are joined up to --seq-length tokens)
  --bf16                       compute in bfloat16 (default: fp32)
  --tensor-model-parallel-size N, --pipeline-model-parallel-size N, --sequence-parallel
"""
_GENERATING = """\
The model and its layout take the flags of `evaluate`. The most used:
  --hf-model NAME_OR_DIR, --load DIR, --lora-load DIR, --qlora
                               a Hugging Face model; a checkpoint; an adapter; a 4-bit base
  --bf16                       compute in bfloat16 (default: fp32)
  --seq-length N               the context, for a prompt and its answer (default: the model's limit)
  --micro-batch-size N         prompts in one batch (default: 8)
  --seed N                     for sampling (default: 1234)
  --chat-template FILE         for a chat: a Jinja template, in place of the tokenizer's
  --chat-template-kwargs NAME=VALUE...
                               its settings, as in enable_thinking=false
  --tensor-model-parallel-size N, --pipeline-model-parallel-size N, --expert-model-parallel-size N

--json prints a line for each prompt, with prompt, text, token_ids and ended_by; with tools, also tool_calls.
"""
_COMPARING = """\
The model and its layout take the flags of `generate`. The most used:
  --load DIR [--ckpt-step N|best], --lora-load DIR [--qlora]
                               the fine-tune: a checkpoint, or an adapter [over a 4-bit base]
  --base NAME_OR_DIR           where its base is now, if that has moved
  --data-path PATH...          records that it was not trained on (default: those that its run validated on)
  --map-keys OURS=YOURS...     name their keys, as for `finetune`
  --eval-samples N             score only N of them, taken at even steps (default: all)
  --bf16                       compute in bfloat16 (default: fp32)
  --tensor-model-parallel-size N, --pipeline-model-parallel-size N, --expert-model-parallel-size N

--json prints a line for each model (tuned, base_4bit, base), and then one for each answered record.
"""


def help_parser(command: str) -> Parser:
    """Our flags for a command that takes Megatron's too."""
    groups: tuple[type[Options], ...]
    if command in _MEGATRON_FLAGS:
        usage, epilog = "--data-path FILE [flags]", _EPILOG.format(flags=_MEGATRON_FLAGS[command])
        groups = (*options.FOR_TEXT, *(options.FOR_SAMPLES if command != "pretrain" else ()))
    elif command == "compare":
        usage, epilog, groups = "", _COMPARING, (LaunchOptions,)
    else:
        usage, epilog = "[flags]" if command == "chat" else "--prompt TEXT [flags]", _GENERATING
        groups = (LaunchOptions,)
    usage = f"--hf-model MODEL {usage}" if usage else "--load DIR [--data-path FILE] [flags]"
    parser = Parser(command, usage=f"%(prog)s {usage}", epilog=epilog)
    for group in (*groups, *options.BY_COMMAND.get(command, ())):
        group.add_to(parser)
    return parser


def preprocess_parser() -> Parser:
    parser = Parser("preprocess")
    add = parser.add_argument
    add("--data-path", "--input", nargs="+", required=True, metavar="PATH", help="files, folders or hub names")
    add("--hf-model", metavar="NAME_OR_DIR", help="use this model's tokenizer")
    add("--tokenizer-model", metavar="NAME_OR_DIR", help="or this one")
    add("--stage", choices=list(OBJECTIVES), help="what the data is for (default: what its keys suggest)")
    add("--output-prefix", metavar="P", help="also write P.bin, P.idx and P.manifest.json, for --data-path P")
    add("--data-cache-path", metavar="DIR", help="the token cache (default: ~/.cache/mindspeed_llm)")
    add("--json-keys", nargs="+", metavar="KEY", help="where records keep text (default: text)")
    add("--chat-template", metavar="FILE", help="a Jinja template, in place of the tokenizer's")
    add("--seq-length", type=positive, metavar="N", help="count and show samples as training would cut them")
    SampleOptions.add_to(parser, only=("map_keys", "chat_template_kwargs", "show", "workers"))
    RunOptions.add_to(parser, only=("add_tokens",))
    LaunchOptions.add_to(parser, only=("config", "verbose"))
    add = parser.add_argument_group(
        "as MindSpeed-LLM does, with --handler-name or --tokenizer-name-or-path"
    ).add_argument
    add("--tokenizer-type", metavar="NAME", help="(default: PretrainedFromHF)")
    add("--pack", action="store_true", default=None, help="write rows of --seq-length, each with several samples")
    for flag in ("--vocab-file", "--merge-file", "--log-interval"):
        add(flag, help=argparse.SUPPRESS)
    add_mindspeed_flags(parser, only=_MINDSPEEDS_IN_PREPROCESS)
    return parser


def report_parser() -> Parser:
    parser = Parser("report")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a --metrics-file, or a folder with a metrics.jsonl")
    parser.add_argument("--output", default="report.html", metavar="FILE", help="(default: report.html)")
    return parser


def patches_parser() -> Parser:
    parser = Parser("patches")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or npu (default: auto)")
    parser.add_argument("--json", action="store_true", help="print one line of JSON per patch")
    return parser


def doctor_parser() -> Parser:
    parser = Parser("doctor")
    LaunchOptions.add_to(parser, only=("device",))
    parser.add_argument("--self-test", action="store_true", help="compare each kernel with the portable one")
    return parser
