"""Whole runs of every baseline, in each task that it can do."""

import csv
from functools import partial
from pathlib import Path

import pytest

from fedsim.errors import InputError
from fedsim.methods.registry import KEEPING, METHODS
from fedsim.methods.resolving import resolve_settings
from server.deploy.runtime import OnGrid
from server.planning.options import Options
from server.progress import Listener
from server.runs import launch
from server.store.workspace import Workspace
from tests.helpers import (
    artefact,
    for_method,
    outcome,
    set_flags,
    write_masked_federation,
    write_site,
    write_table,
)
from tests.server.runs.test_resume import stop_at_commit
from tests.server.runs.test_segmentation import MASKS

pytestmark = pytest.mark.slow

BASELINES = [name for name in METHODS if name not in ("routed", "dk-ddil", "dcrm-vit")]


@pytest.mark.parametrize("method", BASELINES)
def test_it_learns_and_resumes_to_the_same_model(
    simulate, federation, workspace, monkeypatch, method
):
    rate = 0.5 if method == "adaptformer" else 0.02  # Its rate is that for a batch of 256.
    settings = for_method({"method": method, "train.learning_rate": rate}, method)
    report = simulate(federation, settings)
    assert report["summary"]["final_balanced_accuracy"] > 0.6
    stop_at_commit(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        simulate(federation, settings)
    resumed = simulate(federation, settings, resume=True)
    assert outcome(resumed, workspace) == outcome(report, workspace)


@pytest.mark.parametrize("method", [name for name in BASELINES if "segmentation" in METHODS[name]])
def test_it_segments_and_keeps_the_dice_of_each_case(simulate, tmp_path, method):
    masked = write_masked_federation(tmp_path / "masked")
    report = simulate(masked, MASKS | {"save_case_scores": True}, method=method)
    red = report["stages"][-1]["sites"]["east"]["structures"]["red"]
    assert red["dice"] > 0.5
    folder = tmp_path / "cache" / "scores" / report["run"] / "east"
    rows = csv.DictReader(max(folder.iterdir()).read_text(encoding="utf-8").splitlines())
    each = [float(row["dice"]) for row in rows if row["structure"] == "red" and row["dice"]]
    assert sum(each) / len(each) == pytest.approx(red["dice"])


def test_under_a_head_blind_to_sites_pooled_is_routed_at_one_site(simulate, tmp_path, workspace):
    counts, rows = {"a": {"red": 8, "green": 8}, "b": {"green": 8, "blue": 8}}, []
    for name, own in counts.items():
        written = write_site(tmp_path / "apart" / name, own, border=ord(name))
        for index, row in enumerate(written):
            row["split"] = ("train", "train", "validation", "test")[index % 4]
            file = str(tmp_path / "apart" / name / row["file"])
            rows.append(row | {"file": file, "patient_id": file})
        write_table(tmp_path / "apart" / name / "labels.csv", written)
    write_table(tmp_path / "together" / "a" / "labels.csv", rows)
    # Classes stand in order of first appearance, so `blue` must sort last in both.
    for folder in ("apart", "together"):
        (tmp_path / folder / "federation.toml").write_text('[aliases]\nblue = "sky"')
    blind = {"head.version": 1}
    pooled = simulate(tmp_path / "apart", blind, method="pooled")
    routed = simulate(tmp_path / "together", blind)
    assert pooled["stages"][0]["rounds"] == routed["stages"][0]["rounds"]
    ours, theirs = (artefact(workspace, report["run"]) for report in (pooled, routed))
    assert all(ours[name].equal(theirs[name]) for name in theirs)
    assert pooled["summary"]["router_accuracy"] is None


def test_pooled_is_refused_where_the_sites_run_elsewhere(federation, workspace):
    options = Options(data=federation, values={"method": "pooled"})
    elsewhere = partial(OnGrid.open, lambda *_: pytest.fail("the sites were asked"))
    with pytest.raises(InputError, match="only a simulation"):
        launch.Launcher(Workspace(workspace), "cpu", Listener(), elsewhere).start(options)


def test_a_presets_top_blocks_is_dropped_where_it_is_idle(simulate, command, federation, tiny):
    assert resolve_settings({}, "paper").backbone.top_blocks == 12
    report = simulate(federation, method="simplecil", preset="paper")
    assert report["settings"]["backbone"]["top_blocks"] is None
    flags = set_flags(for_method(tiny, "simplecil"))
    assert command("run", "--resume", "--preset", "paper", *flags).code == 0


@pytest.mark.parametrize("method", KEEPING)
def test_a_method_that_keeps_cases_says_so_and_stays_in_the_simulation(
    simulate, command, federation, workspace, method
):
    report = simulate(federation, method=method)
    assert "features of single images" in report["sites"]["north"]["sent"]
    assert command("report", "--html", "--to", "report.html").code == 0
    page = Path("report.html").read_text(encoding="utf-8")
    assert ("breaks the rules" in page, "left any hospital" in page) == (True, False)
    refused = command("export", "--to", "model")
    assert (refused.code, "Only a simulation" in refused.err) == (2, True)
    elsewhere = partial(OnGrid.open, lambda *_: pytest.fail("the sites were asked"))
    launcher = launch.Launcher(Workspace(workspace), "cpu", Listener(), elsewhere)
    for privacy in ({}, {"privacy.epsilon": "none"}):
        with pytest.raises(InputError, match="Only a simulation"):
            launcher.start(Options(data=federation, values={"method": method} | privacy))
    erased = command("erase", "--site", "north", "--patient", "red3")
    assert f"images or features: {report['run']}." in " ".join(erased.err.split())
