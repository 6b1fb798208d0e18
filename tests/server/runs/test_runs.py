"""Whole runs through the ServerApp and the ClientApp."""

import shutil
import socket

import pytest
import torch

import fedsim
from fedsim.errors import InputError, RunError
from fedsim.tensors import to_bytes
from server.store.workspace import Workspace
from server.transport.local_grid import LocalGrid
from tests.helpers import artefact, outcome, shared, write_site, write_table


def test_sites_learn_in_the_order_of_their_dates(unbroken):
    report = unbroken.report
    assert (report["format"], report["status"], report["method"]) == (1, "finished", "routed")
    assert report["order"] == [s["site"] for s in report["stages"]] == ["north", "east", "central"]
    assert report["classes"] == ["green", "red", "blue"]
    assert [stage["pooled"]["n"] for stage in report["stages"]] == [6, 13, 22]
    # Sites still to come are scored too, and a class that the model lacks counts against it.
    assert report["stages"][0]["sites"]["east"]["balanced_accuracy"] <= 0.5
    summary = report["summary"]
    assert (summary["final_balanced_accuracy"], summary["router_accuracy"]) == (1, 1)
    assert summary["majority_accuracy"] == 12 / 22


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"method": "dk-ddil"},
        {"head.enabled": False},
        {"backbone.top_blocks": 3},
        {"train.epochs_per_round": 2},
    ],
)
def test_other_settings_learn_too(simulate, federation, settings):
    assert simulate(federation, settings)["summary"]["final_balanced_accuracy"] > 0.8


def test_the_seed_alone_decides_the_result(simulate, federation, workspace, unbroken, monkeypatch):
    other = simulate(federation, seed=1)
    assert outcome(other, workspace)[1] != unbroken.outcome[1]
    pull = LocalGrid.pull_messages
    monkeypatch.setattr(LocalGrid, "pull_messages", lambda grid, ids: pull(grid, ids[::-1]))
    torch.manual_seed(123)
    assert outcome(simulate(federation), workspace) == unbroken.outcome


def test_no_stage_depends_on_a_later_site(simulate, federation, workspace, unbroken):
    shutil.rmtree(federation / "central")
    report = simulate(federation)
    for shorter, longer in zip(report["stages"], unbroken.report["stages"], strict=False):
        others = {"sites": None, "waiting": None}
        assert shorter | others == longer | others
    own = artefact(workspace, report["run"], "stage-2")
    assert to_bytes(own) == to_bytes(
        artefact(unbroken.workspace, unbroken.report["run"], "stage-2")
    )


def test_test_labels_steer_nothing(simulate, tmp_path, workspace):
    rows = write_site(tmp_path / "data" / "only", {"red": 10, "green": 10})
    for index, row in enumerate(rows):
        row["split"] = ["train", "train", "train", "validation", "test"][index % 5]
    write_table(tmp_path / "data" / "only" / "labels.csv", rows)
    honest = simulate(tmp_path / "data")
    for row in rows[4::5]:
        row["label"] = "red" if row["label"] == "green" else "green"
    write_table(tmp_path / "data" / "only" / "labels.csv", rows)
    flipped = simulate(tmp_path / "data")
    assert outcome(honest, workspace)[1] == outcome(flipped, workspace)[1]
    assert [report["summary"]["final_accuracy"] for report in (honest, flipped)] == [1, 0]


def test_nothing_identifying_leaves_a_site(simulate, tmp_path, workspace, monkeypatch):
    site = tmp_path / "data" / "only"
    rows = write_site(site, {"red": 8, "green": 8})
    (site / "images").rename(site / "MARKER")
    for row in rows:
        row.update(file=row["file"].replace("images", "MARKER"), patient_id=f"MARKER{row['file']}")
    write_table(site / "labels.csv", rows)
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "data").rglob("*")}
    replies, pull = [], LocalGrid.pull_messages

    def listen(grid, ids):
        for reply in pull(grid, ids):
            replies.append(str([dict(record) for record in reply.content.config_records.values()]))
            replies.append(str(list(reply.content["tensors"])))
            yield reply

    def connect(*_):
        pytest.fail("a run with local weights opened a connection")

    monkeypatch.setattr(LocalGrid, "pull_messages", listen)
    monkeypatch.setattr(socket.socket, "connect", connect)
    simulate(tmp_path / "data")
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "data").rglob("*")} == before
    (site / rows[0]["file"]).write_text("no picture")
    with pytest.raises(InputError) as refusal:
        simulate(tmp_path / "data")
    assert "MARKER" in refusal.value.__notes__[0]
    assert '"site":"only"' in "".join(replies)
    assert "MARKER" not in "".join(replies) + str(refusal.value)
    assert not any(b"MARKER" in p.read_bytes() for p in workspace.rglob("*") if p.is_file())


def test_a_rare_class_enters_no_sum_but_is_still_tested(simulate, tmp_path, workspace):
    site = tmp_path / "data" / "only"
    rows = write_site(site, {"red": 10, "green": 10, "blue": 3})
    with_rare = simulate(tmp_path / "data")
    write_table(site / "labels.csv", rows[:20])
    without = simulate(tmp_path / "data")
    assert with_rare["sites"]["only"]["withheld"] == ["blue"]
    sent = [to_bytes(artefact(workspace, r["run"], "stage-1")) for r in (with_rare, without)]
    assert sent[0] == sent[1]
    assert with_rare["stages"][0]["validation"] == without["stages"][0]["validation"]
    assert with_rare["summary"]["final_balanced_accuracy"] == pytest.approx(2 / 3)


@pytest.mark.slow
@pytest.mark.parametrize("counts", [{"red": 1}, {"red": 2}, {"red": 1, "green": 1}])
def test_a_site_of_one_or_two_cases_is_refused_or_trains_by_consent(
    simulate, federation, counts, workspace
):
    write_site(federation / "tiny", counts, acquired="2001")
    with pytest.raises(InputError, match=r"'tiny'.*min_class_size=1"):
        simulate(federation)
    assert Workspace(workspace).run_ids() == []
    assert simulate(federation, {"min_class_size": 1})["summary"]["final_accuracy"] > 0.8


@pytest.mark.parametrize("method", ["routed", "dk-ddil"])
def test_a_site_of_one_class_no_test_case_and_a_batch_plus_one(simulate, tmp_path, method):
    write_site(tmp_path / "data" / "only", {"red": 9}, split="train")
    with pytest.raises(InputError, match="nothing to tell apart"):
        simulate(tmp_path / "data", method=method)
    write_site(tmp_path / "data" / "other", {"green": 3}, split="train")
    report = simulate(tmp_path / "data", {"split.validation": 0.0}, method=method)
    assert report["status"] == "finished"
    assert report["sites"]["only"]["splits"] == {"train": 9, "validation": 0, "test": 0}
    defined = {key for key, value in report["summary"].items() if value is not None}
    assert defined == {"intervals", "trainable_parameters", "active_parameters", "bytes_sent"}


def test_divergence_names_the_site_and_the_fix(simulate, federation):
    with pytest.raises(RunError, match=r"'north'.*not finite.*learning_rate"):
        simulate(federation, {"train.learning_rate": 1e30})


@pytest.mark.slow
def test_the_pretrained_backbone_learns_real_ultrasound(tmp_path):
    for name in ("busi_cairo", "breast_poland"):
        source = shared("data/breast_us") / name
        rows = [line.split(",") for line in (source / "labels.csv").read_text().splitlines()[1:]]
        table = [
            {"file": source / file, "label": label, "patient_id": patient, "acquired": acquired}
            for wanted in ("benign", "malignant")
            for file, label, patient, _, acquired in [r for r in rows if r[1] == wanted][:60]
        ]
        write_table(tmp_path / "data" / name / "labels.csv", table)
    report = fedsim.simulate(tmp_path / "data", settings={"train.epochs": 1})
    assert report["order"] == ["busi_cairo", "breast_poland"]
    assert report["summary"]["final_balanced_accuracy"] >= 0.65  # Chance is 0.5.


def test_the_model_is_the_candidate_that_validation_chose(classifier):
    chosen = classifier.report["stages"][-1]["calibration"]
    model = artefact(classifier.workspace, classifier.report["run"])
    assert {name: float(model[f"grid.{name}"]) for name in chosen} == pytest.approx(chosen)
    first = {"trust": 200, "frozen_weight": 0.25, "adapted_weight": 0.06, "lean": 0}
    assert chosen.keys() == first.keys()
    assert chosen != first  # Which serves when nothing chooses.


def test_fewer_evaluations_leave_the_final_model_alone(simulate, federation, workspace, unbroken):
    report = simulate(federation, {"evaluation.every": 5})
    middle = report["stages"][1]
    assert middle["pooled"]["accuracy"] is None
    assert [name for name, scores in middle["sites"].items() if scores["n"]] == [middle["site"]]
    assert report["stages"][-1] == unbroken.report["stages"][-1]


def test_a_run_resumes_under_its_own_preset_though_it_overruled_part_of_it(
    simulate, command, federation
):
    simulate(federation, method="simplecil", preset="quick")
    assert command("run", "--resume", "--preset", "quick").code == 0
    assert "keeps its own settings" in command("run", "--resume", "--preset", "paper").err
