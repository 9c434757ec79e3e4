"""Our own flags. Imports nothing heavy, so that `--help` answers at once."""

import argparse
from typing import NoReturn

from mindspeed_llm.errors import UserError

_DESCRIPTIONS = {
    "pretrain": "Train a language model to predict the next token of your text.",
    "evaluate": "Measure a model's loss and perplexity on your text.",
}

_MEGATRON_FLAGS = {
    "pretrain": """\
  --train-iters N              how many steps to train for
  --save DIR, --save-interval N
                               where and how often to save; a checkpoint found there is resumed
  --load DIR [--finetune]      continue from a checkpoint [or start a new run from its weights]
  --global-batch-size N        sequences per step (default: one micro-batch per data-parallel rank)
  --lr X                       peak learning rate (default: 5e-5 from trained weights, else 3e-4)
  --split A,B,C                shares for training, validation and test (default: 99,1,0)
  --eval-interval N            steps between validations (default: only at the end)
  --tensorboard-dir DIR
""",
    "evaluate": "  --load DIR                   a checkpoint to evaluate\n",
}

_EPILOG = """\
Every Megatron flag keeps its name and meaning. The most used:
  --data-path PATH...          text or JSON Lines files, or Megatron .bin/.idx prefixes
{flags}\
  --seq-length N               tokens per sequence (default: 2048, or the model's limit if lower)
  --micro-batch-size N         sequences per forward pass (default: 1)
  --bf16                       compute in bfloat16 (default: fp32)
  --tensor-model-parallel-size N, --pipeline-model-parallel-size N, --sequence-parallel
"""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def command_parser(command: str) -> Parser:
    parser = Parser(
        prog=f"mindspeed-llm {command}",
        usage="%(prog)s --hf-model MODEL --data-path FILE [flags]",
        description=_DESCRIPTIONS[command],
        epilog=_EPILOG.format(flags=_MEGATRON_FLAGS[command]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--help-megatron", action="store_true", help="list all of Megatron's flags, and exit")
    parser.add_argument("--nproc", type=_positive, metavar="N", help="start N ranks on this machine (default: 1)")
    add_flags(parser)
    return parser


def add_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    add = parser.add_argument_group("run").add_argument
    add("--hf-model", metavar="NAME_OR_DIR", help="take the architecture, tokenizer and weights from this model")
    add("--device", choices=["auto", "cpu", "cuda", "npu"], default="auto", help="(default: auto)")
    add("--json-keys", nargs="+", default=["text"], metavar="KEY", help="where JSON records keep text (default: text)")
    add("--eval-at-start", action="store_true", help="validate before the first step too")
    add("--eval-samples", type=_positive, default=256, metavar="N", help="sequences per validation (default: 256)")
    add("--no-fast-path", action="store_false", dest="fast_path", help="use Megatron's own layers, for comparison")

    add = parser.add_argument_group("output").add_argument
    add("--metrics-file", metavar="F", help="append a line of JSON per logged step and per validation")
    add("--json", action="store_true", help="put only JSON on standard output")
    add("--verbose", action="store_true", help="show all that Megatron prints, and tracebacks")

    add = parser.add_argument_group("layers").add_argument
    add("--embed-layernorm", action="store_true", help="add a LayerNorm after the token embedding")
    add("--embedding-multiplier-scale", type=float, default=1.0, metavar="X", help="then multiply the embedding by X")
    add("--output-multiplier-scale", type=float, default=1.0, metavar="X", help="multiply the logits by X")
    add("--output-logit-softcapping", type=float, metavar="X", help="then cap them smoothly at X")
    add("--output-layer-slice-num", type=_positive, metavar="N", help="compute the head in N vocabulary slices")
    add(
        "--output-layer-memory-mib",
        type=float,
        default=256,
        metavar="M",
        help="memory for the logits that exist at one time (default: 256)",
    )
    add("--qlora-save-dequantize", action="store_true", help="save any 4-bit layer as a dense one")
    return parser
