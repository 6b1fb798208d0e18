"""What a reader is told of a run whose hospitals add noise, or keep their exact counts."""

import inspect
import re
import shutil
from copy import deepcopy
from itertools import chain
from types import SimpleNamespace

import numpy as np
import pytest

from dashboard.blocks import Chart, Columns, Table
from dashboard.render.document import parts
from dashboard.render.formats import markup
from dashboard.runs import Runs
from dashboard.views import findings, sent, state
from dashboard.views.oversight.misses import over_time
from dashboard.views.several import comparison, gains
from dashboard.views.study import paper
from fedsim import protocol
from fedsim.privacy.guarantee import guarantee
from server.reporting.export import export_of
from server.reporting.model_card import model_card
from server.reporting.reports import build_report, list_runs
from server.store import Journal, Workspace, tables
from server.terminal.tables import print_report, print_runs
from tests.dashboard.scenes import simulate, write_noisy_site

GUARANTEE = "differential privacy at epsilon 8, delta 1e-05"
NONE, ESTIMATES = "No privacy guarantee", "Scores and counts are estimates"
MODES = {
    "rounded": {"privacy.exact_counts": False},
    "noisy": {"privacy.epsilon": 8},
    "studied": {"privacy.epsilon": 8, "privacy.exact_counts": True},
}


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("private")
    write_noisy_site(folder / "pair" / "north", {"red": 110, "ash": 110}, "2015", 0)
    write_noisy_site(folder / "pair" / "south", {"red": 90, "ash": 90}, "2019-05", 128)
    settings = {key: tiny[key] for key in ("backbone.name", "image.size")}
    settings |= {"positive": ["red"], "target_sensitivity": 0.3, "subgroups": ["sex"]}
    with pytest.MonkeyPatch.context() as patch:  # Noise of 0, so that no class drops out by chance.
        patch.setattr("fedsim.privacy.curator.gaussian", np.zeros)
        reports = {
            mode: simulate(folder, folder / "pair", settings | own, method="simplecil")
            for mode, own in MODES.items()
        }
    return SimpleNamespace(workspace=Workspace(folder / "workspace"), reports=reports)


def text_of(blocks):
    inner = (
        b
        for block in blocks
        for b in (chain(*block.columns) if isinstance(block, Columns) else [block])
    )
    pieces = (b.description if isinstance(b, Chart) else str(markup(b)) for b in inner)
    return " ".join(re.sub("<[^>]+>", " ", " ".join(pieces)).split())


def shown(made, mode, capsys):
    """All that each kind of reader sees."""
    report, workspace = made.reports[mode], made.workspace
    print_report(report, workspace)
    pages = [block for _, blocks in parts(Runs(workspace), report) for block in blocks]
    return {
        "terminal": " ".join(capsys.readouterr().out.split()),
        "pages": text_of([*state.identity(report), *state.caveats(report), *pages]),
        "card": model_card(export_of(workspace, report["run"]), report),
    }


@pytest.mark.parametrize("mode", MODES)
def test_every_reader_is_told_once_of_the_guarantee_and_of_estimates(made, mode, capsys):
    noisy, estimated = mode != "rounded", mode != "studied"
    manifest = export_of(made.workspace, made.reports[mode]["run"]).manifest
    assert (GUARANTEE if noisy else NONE) in manifest.privacy["statement"]
    for text in shown(made, mode, capsys).values():
        assert (text.count(GUARANTEE), text.count(NONE)) == (noisy, not noisy)
        assert text.count(ESTIMATES) == estimated
        assert ("does not cover them" in text) != estimated
        assert ("AUROC" in text.replace("give no AUROC", "")) != estimated
        assert bool(re.search(r"\d test cases|Test cases \w*[A-Z|]|Cases +B", text)) != estimated


def test_the_list_of_runs_keeps_unlike_guarantees_apart(made, capsys):
    print_runs(list_runs(made.workspace), made.workspace)
    out = capsys.readouterr().out
    told = dict(re.findall(r"([^\n]+)\nRun [^\n]+\n[^\n]+\n(\S+)", out))
    assert told == {
        f"{NONE}. Scores are estimates.": made.reports["rounded"]["run"],
        f"{GUARANTEE.capitalize()}. Scores are estimates.": made.reports["noisy"]["run"],
        f"{GUARANTEE.capitalize()}. Scores are exact.": made.reports["studied"]["run"],
    }


@pytest.mark.parametrize("mode", MODES)
def test_the_page_for_a_paper_shows_only_what_the_tallies_allow(made, mode):
    blocks = list(paper.study(made.reports[mode]))
    found, text = {b.name: b for b in blocks if isinstance(b, Table)}, text_of(blocks)
    assert not found.keys() & {"patients", "calibration"}
    assert ("counted only by patient" in text) == (mode != "studied")
    assert not re.search(r"Left out: \d|\d records", text)
    assert re.search(rf"Included: about \d+ {'cases' if mode == 'rounded' else 'patients'}", text)
    screening = made.reports[mode]["details"]["pooled"]["screening"]
    (half,) = (row for row in found["benefit"].rows if row[1] == 0.5)
    gained = screening["positive"] - screening["missed"] - screening["false_alarms"]
    assert half[2].value == pytest.approx(gained / (screening["positive"] + screening["negative"]))


def test_a_run_without_settings_states_nothing():
    assert guarantee({})["statement"] is None
    assert guarantee({"method": "routed"})["statement"].startswith(NONE)


def test_estimated_misses_over_time_are_told_as_rough(made):
    report = deepcopy(made.reports["noisy"])
    report["stages"][-1]["sites"]["north"]["screening"]["missed"] = 0
    text = text_of(over_time(report, "north"))
    assert re.search(r"screening missed few or none of about \d+ patients with red", text)
    assert "can move while the model does not" in text
    assert not re.search(r"missed \d", text)
    for stage in report["stages"]:
        stage["sites"]["north"]["screening"]["missed"] = None
    assert "has had a threshold" in text_of(over_time(report, "north"))


def test_a_rounded_zero_is_not_told_as_no_missed_cancer(made):
    report = deepcopy(made.reports["noisy"])
    details = report["details"]["pooled"]
    details["screening"]["missed"] = details["classes"]["red"]["false_negatives"] = 0
    sentences = list(findings.misses(report, details))
    assert len(sentences) == 2
    assert all(re.search("misses few or none of about .*95% CI", each) for each in sentences)


def test_estimates_of_two_turns_are_held_together_only_as_shares(made):
    def counted(mode):
        north = made.reports[mode]["details"]["sites"]["north"]
        return ["missed" in each for each in north["class_changes"]["since_joining"].values()]

    assert (counted("noisy"), counted("studied")) == ([False] * 2, [True] * 2)


def test_tokens_are_not_taken_for_other_data(made):
    report, runs = made.reports["noisy"], Runs(made.workspace)
    text = text_of(comparison.side_by_side(report, runs.finished()))
    assert "different images" not in text
    assert all(words in text for words in ("no fingerprint", GUARANTEE, NONE.lower()))
    assert "no other run can be held" in text_of(gains.how_to_compare(runs, report))
    command = text_of(gains.how_to_compare(runs, made.reports["studied"]))
    assert ("split.version=3" in command, "privacy." in command) == (True, False)


def test_only_a_run_without_noise_is_said_not_to_be_anonymous(made):
    pages = {mode: text_of(sent.account(report)) for mode, report in made.reports.items()}
    assert [mode for mode in pages if "None of this is anonymous" in pages[mode]] == ["rounded"]
    assert [mode for mode in pages if "leave without noise" in pages[mode]] == ["studied"]
    assert not any("No hospital has withheld" in page for page in pages.values())


def test_what_left_a_deployed_hospital_is_what_its_ledger_says(made, tmp_path):
    workspace = Workspace(shutil.copytree(made.workspace.folder, tmp_path / "copy"))
    before = made.reports["noisy"]
    kinds = ["failure", *re.findall(r'kind = "(.+)"', inspect.getsource(protocol))]
    stated = {
        "messages": {kind: place + 1 for place, kind in enumerate(kinds)},
        "bytes": {kind: 1000 + place for place, kind in enumerate(kinds)},
        "epsilon": 7.25,
    }
    for site in ("north", "gone"):
        row = tables.Ledger(run_id=before["run"], site=site, statement=stated)
        Journal(workspace, before["run"]).revise(row)
    report, total = build_report(workspace, before["run"]), sum(stated["bytes"].values())
    assert report["sites"]["north"]["sent"] == stated["bytes"]
    south = sum(before["sites"]["south"]["sent"].values())
    assert report["summary"]["bytes_sent"] == 2 * total + south

    blocks = list(sent.account(report))
    found = {block.name: block.rows for block in blocks if isinstance(block, Table)}
    expected = [[k, n, stated["bytes"][k], ""] for k, n in stated["messages"].items()]
    expected.append(["In all", sum(stated["messages"].values()), total, 7.25])
    assert [row[1:] for row in found["ledgers"]] == 2 * expected
    assert [row[0].name for row in found["sent"]] == ["south"]
    assert [kind for kind in kinds if f"{kind}: " not in text_of(blocks)] == []
