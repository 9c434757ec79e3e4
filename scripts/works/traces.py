"""Tracing a step of ours or of its eager peer, in bf16, in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from works.jobs import TRACED

if TYPE_CHECKING:
    from mindspeed_llm.device.tracing.step import Figures


class Failed(Exception):
    """A case's process ended with an error."""


def ours(
    work: str, model: str, sequence: int, *, graphs: bool, device: str = "cuda", flags: Sequence[str] = ()
) -> "Figures":
    with tempfile.TemporaryDirectory() as folder:
        command = TRACED[work].command(sequence, Path(folder), graphs=graphs)
        common = "--hf-model", model, "--bf16", "--device", device, "--data-cache-path", folder
        plan = json.loads(_last_line_of("-m", "mindspeed_llm", "plan", *command, *common, *flags, "--trace", "--json"))
    if graphs and plan["trace"]["launches"] == plan["trace"]["kernels"]:
        raise Failed(f"the trace of {work} replayed no graph. {' '.join(plan['notes'])}")
    return plan["trace"]


def decoding(model: str, context: int, *, graphs: bool) -> "Figures":
    flags = (
        "--hf-model",
        model,
        "--bf16",
        "--micro-batch-size",
        "64",
        "--seq-length",
        str(context),
        "--temperature",
        "1",
    )
    command = "plan", "generate", *flags, "--device-graphs", "on" if graphs else "off", "--trace", "--json"
    return json.loads(_last_line_of("-m", "mindspeed_llm", *command))["trace"]


def peer(work: str, model: str, sequence: int) -> "Figures":
    """With a GPU's kernels."""
    return json.loads(_last_line_of(str(Path(__file__).parents[1] / "trace_peer.py"), work, model, str(sequence)))


def _last_line_of(*arguments: str) -> str:
    # Libraries that find a real GPU might take other paths, and a trace should be the same on every machine.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)
    if result.returncode:
        raise Failed(f"python {' '.join(arguments)} failed:\n{result.stderr[-3000:]}")
    return result.stdout.splitlines()[-1]
