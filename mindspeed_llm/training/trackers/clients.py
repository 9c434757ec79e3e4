"""Each tracker's own library, behind the same few methods. Only a tracker's process makes one."""

import html
import json
import os
import re
import textwrap
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

from mindspeed_llm.training.trackers.protocol import Row, Run


class Client(ABC):
    """
    Attributes:
        module, requirement: What to import, and what to install for that.
        project_variable: The library's own way of naming a project.
        where: The run's address or folder.
    """

    module: ClassVar[str]
    requirement: ClassVar[str]
    project_variable: ClassVar[str] = ""
    where: str

    @abstractmethod
    def __init__(self, run: Run) -> None:
        """Starts the run, or continues the one with its id."""

    @abstractmethod
    def log(self, rows: list[Row]) -> None: ...

    @abstractmethod
    def finish(self, *, has_failed: bool) -> None: ...


class Wandb(Client):
    module = requirement = "wandb"
    project_variable = "WANDB_PROJECT"

    def __init__(self, run: Run) -> None:
        import wandb

        self._run = wandb.init(
            id=run.id,
            resume="allow",
            project=run.project,
            entity=run.entity,
            name=run.name,
            dir=run.folder,
            config=run.settings,
            settings=wandb.Settings(console="off", save_code=False),
        )
        # Its own step only rises, so it would drop the steps that a resume takes again.
        self._run.define_metric("*", step_metric="iteration")
        self.where = str(Path(self._run.dir).parent if self._run.offline else self._run.url)

    def log(self, rows: list[Row]) -> None:
        import wandb

        for row in rows:
            pages = {key: wandb.Html(f"<pre>{html.escape(text)}</pre>") for key, text in row.texts.items()}
            self._run.log({"iteration": row.iteration, **row.scalars, **pages})

    def finish(self, *, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


class SwanLab(Client):
    module = requirement = "swanlab"
    project_variable = "SWANLAB_PROJECT_NAME"

    def __init__(self, run: Run) -> None:
        import swanlab

        self.where = str(Path(run.folder, "swanlog"))
        self._run = swanlab.init(
            id=run.id, resume="allow", project=run.project, name=run.name, log_dir=self.where, config=run.settings
        )
        if self._run.mode == "online":
            self.where = self._run.url

    def log(self, rows: list[Row]) -> None:
        import swanlab

        for row in rows:
            self._run.log(row.scalars | {key: swanlab.Text(text) for key, text in row.texts.items()}, row.iteration)

    def finish(self, *, has_failed: bool) -> None:
        self._run.finish("crashed" if has_failed else "success", "The job failed." if has_failed else None)


class MLflow(Client):
    module, requirement = "mlflow", "mlflow-skinny"
    project_variable = "MLFLOW_EXPERIMENT_NAME"
    _ID_TAG = "mindspeed_llm_run"  # MLflow chooses its own ids.

    def __init__(self, run: Run) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        if not (store := os.environ.get("MLFLOW_TRACKING_URI")):
            store = Path(run.folder, "mlruns").as_uri()
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # Its other local store needs the whole MLflow.
        self._client = client = MlflowClient(store)
        experiment = client.get_experiment_by_name(run.project)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(run.project)
        earlier = client.search_runs([experiment_id], f"tags.{self._ID_TAG} = '{run.id}'", max_results=1)
        own = (
            earlier[0] if earlier else client.create_run(experiment_id, tags={self._ID_TAG: run.id}, run_name=run.name)
        )
        self._id, known = own.info.run_id, own.data.params
        client.update_run(self._id, "RUNNING")
        settings = {name: str(value) for name, value in run.settings.items()}
        # A parameter cannot be changed.
        changed = [RunTag(f"resumed.{name}", text) for name, text in settings.items() if known.get(name, text) != text]
        new = [Param(name, text) for name, text in settings.items() if name not in known]
        client.log_batch(self._id, params=new, tags=changed)
        self.where = f"{store}, as run {self._id}"

    def log(self, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        # In a folder, `validation_loss` is a file, and so `validation_loss/name` cannot be one.
        metrics = [
            Metric(re.sub(r"[^\w\- ]", ".", key), value, int(1000 * row.seconds), row.iteration)
            for row in rows
            for key, value in row.scalars.items()
        ]
        self._client.log_batch(self._id, metrics)
        for row in rows:
            for key, text in row.texts.items():
                self._client.log_text(self._id, text, f"{key}/{row.iteration:07}.txt")

    def finish(self, *, has_failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if has_failed else "FINISHED")


class TensorBoard(Client):
    """Torch's writer would cost this process the import of torch."""

    module = requirement = "tensorboard"

    def __init__(self, run: Run) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.where, self._writer = run.folder, EventFileWriter(run.folder)
        # Readers forget the steps that were logged after the checkpoint.
        restart = SessionLog(status=SessionLog.START)
        self._writer.add_event(Event(wall_time=time.time(), step=run.first_iteration + 1, session_log=restart))
        self.log([Row(run.first_iteration, time.time(), texts={"settings": json.dumps(run.settings, indent=1)})])

    def log(self, rows: list[Row]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.text.summary_v2 import text_pb

        for row in rows:
            event = Event(wall_time=row.seconds, step=row.iteration)
            for key, value in row.scalars.items():
                event.summary.value.add(tag=key, simple_value=value)
            for key, text in row.texts.items():  # Indented, since it is read as Markdown.
                event.summary.MergeFrom(text_pb(key, textwrap.indent(text, "    ")))
            self._writer.add_event(event)
        self._writer.flush()

    def finish(self, *, has_failed: bool) -> None:
        self._writer.close()


CLIENTS: dict[str, type[Client]] = {"wandb": Wandb, "swanlab": SwanLab, "mlflow": MLflow, "tensorboard": TensorBoard}
