"""The flags of `plan` itself. Imports nothing heavy, so that `--help` answers at once."""

from argparse import Namespace

from mindspeed_llm.errors import UserError
from mindspeed_llm.job.entries import Entry, gather
from mindspeed_llm.job.flags import Parser, prepare_process
from mindspeed_llm.options import above_zero, positive

_LAUNCHERS = {
    "pretrain_gpt.py": "pretrain",
    "posttrain_gpt.py": "finetune",
    "evaluation.py": "evaluate",
    "inference.py": "generate",
}
_COMMANDS = (*_LAUNCHERS.values(), "chat", "compare")
_MOST_RANKS = 2**20


def parse(words: list[str]) -> tuple[Namespace, list[Entry]]:
    """Returns the job's own settings too."""
    parser = Parser(
        "plan",
        usage="%(prog)s COMMAND --world-size N [--device-memory GIB] [--trace] [--json] FLAGS",
        epilog=f"COMMAND is one of {', '.join(_COMMANDS)}, or a launcher such as pretrain_gpt.py. FLAGS are the job's.",
    )
    add = parser.add_argument
    add("--world-size", type=positive, metavar="N", help="the job's ranks, on all hosts (default: --nproc, or 1)")
    add("--device-memory", type=above_zero, metavar="GIB", help="also rank the layouts that fit such a device")
    add(
        "--trace",
        action="store_true",
        help="also run some steps without a device, and count what they would ask of --device cuda (or npu)",
    )
    add("--json", action="store_true", help="put one line of JSON on standard output")
    add("--nproc", type=positive, metavar="N", help="the same as --world-size")
    options, rest = parser.parse_known_args(words)
    name = rest[0].rpartition("/")[2] if rest else ""
    options.command = _LAUNCHERS.get(name, name)
    if options.command not in _COMMANDS:
        raise UserError(f"plan takes the job's command first: one of {', '.join(_COMMANDS)}. See --help.")
    entries = gather(rest[1:])
    launch = prepare_process(entries)
    options.device, options.verbose, options.json = launch.device, launch.verbose, options.json or launch.json
    if options.world_size and options.nproc not in (None, options.world_size):
        raise UserError(f"--nproc {options.nproc} contradicts --world-size {options.world_size}. Leave one out.")
    options.world_size = options.world_size or options.nproc or launch.nproc or 1
    if options.world_size > _MOST_RANKS:
        raise UserError(f"--world-size {options.world_size} is past the limit of {_MOST_RANKS}. Lower it.")
    if options.trace and options.command not in ("pretrain", "finetune", "generate", "chat"):
        raise UserError(f"--trace follows the steps of training and generating, not {options.command}. Leave it out.")
    return options, entries
