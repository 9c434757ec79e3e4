"""`--enable-mg2hf-convert`: exporting checkpoints as they are saved."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from megatron.training.callbacks import Callback

from mindspeed_llm import console
from mindspeed_llm.cli import export
from mindspeed_llm.cli.arguments import Arguments
from mindspeed_llm.cli.model_flags import architecture_of
from mindspeed_llm.errors import UserError
from mindspeed_llm.export import Exporter
from mindspeed_llm.training.checkpoints import Checkpoint


class ExportAtSave(Callback):
    """In a thread of the last rank, since the others would not wait that long in a collective."""

    def __init__(self, arguments: Arguments) -> None:
        self._args, self._defaults = arguments.args, architecture_of(Arguments([]))
        self._pool, self._pending = ThreadPoolExecutor(1), list[Future[None]]()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._pool:
            yield
        for each in self._pending:
            each.result()

    def on_checkpoint_saved(self, context: Any) -> None:
        iteration = context.durable_iteration
        if console.is_speaker() and (iteration == self._args.train_iters or not self._args.exports_last_only):
            self._pending.append(self._pool.submit(self._export, iteration))

    def _export(self, iteration: int) -> None:
        """A failure must not cost the run, which can be exported later."""
        output = Path(self._args.export_to) / f"mg2hf_iteration{iteration}"
        try:
            if checkpoint := Checkpoint.find("--save", self._args.save, iteration):
                export.write(Exporter(checkpoint, self._defaults), "--hf-save-dir", str(output))
                console.say(f"exported iteration {iteration} to {output}")
        except UserError as error:
            console.say(f"warning: iteration {iteration} was not exported: {error}")
            raise
