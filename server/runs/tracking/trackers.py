"""The trackers. Each brings its own record of a run up to the report, whatever it had before."""

import os
from abc import ABC, abstractmethod
from typing import ClassVar

from server.reporting.reports import Report
from server.runs.tracking.figures import Point, points_of, remarks_of, settings_of
from server.store import Workspace


class Tracker(ABC):
    title: ClassVar[str]
    place: str
    """Where its record is, for people."""

    @abstractmethod
    def __init__(self, workspace: Workspace, run_id: str) -> None: ...

    @abstractmethod
    def log(self, report: Report) -> None: ...


class TensorBoard(Tracker):
    """The run's folder holds one file of events, which is written anew each time."""

    title = "TensorBoard"

    def __init__(self, workspace: Workspace, run_id: str) -> None:
        self._folder = workspace.run_folder(run_id) / "tensorboard"
        self.place = str(self._folder)

    def log(self, report: Report) -> None:
        from torch.utils.tensorboard import SummaryWriter
        from torch.utils.tensorboard.summary import hparams

        older, points = [*self._folder.glob("events.out.tfevents.*")], [*points_of(report)]
        settings = {
            key: value if isinstance(value, int | float) else str(value)
            for key, value in settings_of(report).items()
        }
        # A TensorBoard that is open drops what it has read of the older file.
        with SummaryWriter(str(self._folder), purge_step=0) as writer:
            if report["status"] == "finished":  # Its table keeps the first columns that it sees.
                results = {name: 0 for name, *_ in points if name.startswith("results/")}
                for summary in hparams(settings, results):
                    writer.file_writer.add_summary(summary)
            lines = (f"    {key} = {value!r}" for key, value in settings_of(report).items())
            writer.add_text("settings", "\n".join(lines))
            writer.add_text("remarks", remarks_of(report))
            for name, step, value in points:
                writer.add_scalar(name, value, step)
        for file in older:
            file.unlink()


class MLflow(Tracker):
    title = "MLflow"
    _STATUS: ClassVar = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}

    def __init__(self, workspace: Workspace, run_id: str) -> None:
        # By default a server that is down would hold training up for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        from mlflow import MlflowClient

        given, file = os.environ.get("MLFLOW_TRACKING_URI"), workspace.folder / "mlflow.db"
        self.place = "the place that MLFLOW_TRACKING_URI names" if given else str(file)
        self._client = client = MlflowClient(given or f"sqlite:///{file.as_posix()}")
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "fedsim"
        files = None if given else (workspace.folder / "mlflow").as_uri()
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name, files)
        begun = client.search_runs([experiment], f"tags.fedsim_run = '{run_id}'")
        tags = {"fedsim_run": run_id}
        run = begun[0] if begun else client.create_run(experiment, tags=tags, run_name=run_id)
        self._id, self._settings = run.info.run_id, {*run.data.params}
        self._points = {
            Point(each.key, each.step, each.value)
            for key in run.data.metrics
            for each in client.get_metric_history(self._id, key)
        }

    def log(self, report: Report) -> None:
        from mlflow.entities import Metric, Param, RunTag
        from mlflow.utils.time import get_current_time_millis

        now, status = get_current_time_millis(), self._STATUS.get(report["status"])
        points = [point for point in points_of(report) if point not in self._points]
        settings = {k: v for k, v in settings_of(report).items() if k not in self._settings}
        self._client.log_batch(
            self._id,
            [Metric(name, value, now, step) for name, step, value in points],
            [Param(key, str(value)) for key, value in settings.items()],
            [RunTag("mlflow.note.content", remarks_of(report))],
            synchronous=True,
        )
        self._points.update(points)
        self._settings.update(settings)
        if status:
            self._client.set_terminated(self._id, status)
        else:
            self._client.update_run(self._id, "RUNNING")


TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "mlflow": MLflow}
"""Each name is also that of a module, and of the extra that installs it."""
