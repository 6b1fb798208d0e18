"""A tracker ends up with the report's figures, each once, and can do a run no harm."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from fedsim.errors import InputError
from server.runs.tracking import trackers
from server.runs.tracking.figures import points_of, remarks_of
from server.store import Workspace
from tests.helpers import outcome
from tests.server.runs.test_resume import stop_at_commit

EACH = pytest.mark.parametrize(
    "name", ["tensorboard", pytest.param("mlflow", marks=pytest.mark.slow)]
)


@pytest.fixture(autouse=True)
def _own_store(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME", raising=False)


def in_mlflow(file):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{file.as_posix()}")
    (run,) = client.search_runs([client.get_experiment_by_name("fedsim").experiment_id])
    histories = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
    return run, {key: sorted((m.step, m.value) for m in own) for key, own in histories.items()}


def curves(name, workspace):
    if name == "mlflow":
        return in_mlflow(workspace / "mlflow.db")[1]
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    found = defaultdict(list)
    for file in workspace.glob("runs/*/tensorboard/*"):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in (each for each in event.summary.value if each.HasField("simple_value")):
                found[value.tag].append((event.step, value.simple_value))
    return dict(found)


def check_curves(found, report):
    def counted(values):
        return [(step, pytest.approx(value)) for step, value in enumerate(values, 1)]

    stages = report["stages"]
    assert found["train/loss"] == counted(r["loss"] for stage in stages for r in stage["rounds"])
    assert found["test/accuracy"] == counted(stage["pooled"]["accuracy"] for stage in stages)
    assert found["site/east/accuracy"] == counted(s["sites"]["east"]["accuracy"] for s in stages)
    assert found["results/bytes_sent"] == [(3, pytest.approx(report["summary"]["bytes_sent"]))]
    assert all(len(dict(curve)) == len(curve) for curve in found.values())


@EACH
def test_a_resumed_run_goes_on_in_its_tracker(name, simulate, federation, workspace, command):
    with pytest.MonkeyPatch.context() as patch:
        stop_at_commit(patch, 8)
        with pytest.raises(KeyboardInterrupt):
            simulate(federation, track=name)
    stopped = curves(name, workspace)
    assert len(stopped["test/accuracy"]) == 1
    assert not [key for key in stopped if key.startswith("results/")]
    if name == "mlflow":
        assert in_mlflow(workspace / "mlflow.db")[0].info.status == "KILLED"
    for again in ([], ["--track", name]):
        report = json.loads(command("run", "--resume", "--json", *again).out)
        check_curves(curves(name, workspace), report)
    assert {each.name for each in Path().iterdir()} == {"cache", "trio", "workspace"}
    if name == "mlflow":
        run = in_mlflow(workspace / "mlflow.db")[0]
        assert (run.info.status, run.info.run_name) == ("FINISHED", report["run"])
        assert run.data.params["train.epochs"] == "3"
        assert run.data.params["backbone.name"] == Path(report["settings"]["backbone"]["name"]).name


def test_a_failing_tracker_changes_nothing(
    simulate, federation, workspace, unbroken, monkeypatch, caplog
):
    def fail(*_):
        raise OSError("the disk is full")

    monkeypatch.setattr(trackers.TensorBoard, "log", fail)
    report = simulate(federation, track="tensorboard")
    assert outcome(report, workspace) == unbroken.outcome
    assert caplog.text.count("TensorBoard failed (the disk is full)") == 2
    assert f"--resume {report['run']} --track tensorboard" in caplog.text


@pytest.mark.parametrize(
    ("name", "message"), [("mlflow", '".[mlflow]"'), ("tensorbord", "Did you mean 'tensorboard'")]
)
def test_a_tracker_that_is_not_there_is_refused_first(name, message, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    result = command("run", "--track", name)
    assert (result.code, Workspace().run_ids()) == (2, [])
    assert message in result.err


def test_a_refused_run_is_not_tracked(simulate, workspace):
    with pytest.raises(InputError):
        simulate("nowhere", track="mlflow")
    assert not (workspace / "mlflow.db").exists()


@pytest.mark.slow
def test_mlflow_takes_its_own_variable_and_any_name(unbroken, workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{(tmp_path / 'own.db').as_posix()}")
    text = json.dumps(unbroken.report).replace('"east"', '"Süd (1/2)"').replace('"red"', '".."')
    trackers.MLflow(Workspace(workspace), "run").log(json.loads(text))
    found = in_mlflow(tmp_path / "own.db")[1]
    assert len(found["site/Süd _28_1_2f_2_29_/accuracy"]) == 3
    assert "classes/_2e_./sensitivity" in found
    assert not workspace.exists()


def test_each_task_logs_its_own_scores(segmenter):
    report = segmenter.report
    found = {(name, step): value for name, step, value in points_of(report)}
    assert found["site/north/dice", 1] == report["stages"][0]["sites"]["north"]["dice"]
    assert (
        found["structures/red/dice", 2]
        == report["stages"][1]["pooled"]["structures"]["red"]["dice"]
    )
    assert f"    {report['privacy']['statement']}" in remarks_of(report)


def test_a_private_run_logs_its_noisy_scores_and_no_loss(simulate, federation, workspace, caplog):
    private = {"privacy.epsilon": 100, "privacy.classes": ["blue", "green", "red"]}
    report = simulate(federation, private, track="tensorboard")
    found = curves("tensorboard", workspace)
    assert found["results/final_accuracy"] == [
        (3, pytest.approx(report["summary"]["final_accuracy"]))
    ]
    assert not [key for key in found if key.startswith("train/")]
    assert "failed" not in caplog.text
