"""`export`: checking where it reads and writes, and leaving a whole folder or none."""

import os
import shutil
from argparse import Namespace
from pathlib import Path

import torch

from mindspeed_llm import console
from mindspeed_llm.cli.arguments import Arguments
from mindspeed_llm.cli.model_flags import architecture_of
from mindspeed_llm.cli.resume import why_no_checkpoint
from mindspeed_llm.errors import UserError
from mindspeed_llm.export import Exporter
from mindspeed_llm.training.checkpoints import Checkpoint

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def run(options: Namespace) -> None:
    checkpoint = Checkpoint.find("--load", options.load, options.ckpt_step)
    if checkpoint is None:
        raise UserError(f"--load {options.load}: {why_no_checkpoint(Path(options.load))}.")
    output = Path(options.output).expanduser().resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"--output {options.output} is not empty, and export overwrites nothing. Name a new folder.")
    if options.adapter and options.merge_onto:
        raise UserError("--adapter merges nothing, so --merge-onto would be ignored. Leave one out.")
    exporter = Exporter(checkpoint, architecture_of(Arguments([])))
    dtype = _DTYPES.get(options.dtype, exporter.trained_dtype)
    partial = output.with_name(f".{output.name}.{os.getpid()}.partial")
    try:
        partial.mkdir(parents=True)
        if options.adapter:
            exporter.write_adapter(partial, dtype)
        else:
            shard_bytes, onto_original = int(options.max_shard_mib * 2**20), options.merge_onto == "original"
            exporter.write_model(partial, dtype, shard_bytes, base=options.base, onto_original=onto_original)
        _move_into_place(partial, output)
    except OSError as error:
        raise UserError(f"--output {options.output} cannot be written ({error}). Choose another place.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    what = "adapter" if options.adapter else "model"
    console.say(f"wrote the {what} of iteration {checkpoint.iteration} to {options.output}")
    if options.adapter and exporter.adapter and exporter.adapter.quantization:
        console.say(
            "note: it was trained on a 4-bit base, so load its base in NF4 too. With double quantisation, or shards "
            "off block edges, that gives slightly other codes; a merged export is exact."
        )


def _move_into_place(partial: Path, output: Path) -> None:
    if not output.exists():
        partial.rename(output)
        return
    # The empty folder may be a mount point, or someone's working directory.
    for path in partial.iterdir():
        shutil.move(path, output / path.name)
