import copy
import html
import json
import pickle
import re
from pathlib import Path

import pytest

import fedsim
from fedsim.errors import InputError
from fedsim.tasks import TASKS
from server.store import Workspace
from tests.helpers import write_site


def shown(report):
    return html.unescape(re.sub(r"<[^>]*>", "", report._repr_html_())).split()


def test_it_is_still_a_dictionary(unbroken):
    report = unbroken.report
    assert isinstance(report, dict)
    assert json.loads(json.dumps(report)) == report == pickle.loads(pickle.dumps(report))
    assert shown(copy.deepcopy(report)) == shown(report)


def test_it_shows_what_the_command_prints(command, classifier):
    printed = command("report", "--workspace", classifier.workspace).out
    assert "".join(shown(classifier.report)) == "".join(printed.split())


@pytest.mark.parametrize("made", ["classifier", "segmenter"])
def test_frames_hold_the_reports_figures(request, made):
    report = request.getfixturevalue(made).report
    task, last = TASKS[report["task"]], report["stages"][-1]
    sites, stages, classes = report.by_site(), report.by_stage(), report.by_class()
    assert list(sites.index) == report["order"] == ["north", "east"]
    assert sites[task.main].to_dict() == {n: s[task.main] for n, s in last["sites"].items()}
    assert list(sites.columns[:2]) == ["n", task.headline]
    assert stages["joined"].tolist() == [True, False, True, True]
    assert stages.loc[(1, "east"), task.main] == report["stages"][0]["sites"]["east"][task.main]
    assert sorted(classes.index) == sorted(report["classes"])
    assert {column.key for column in task.rows.columns} <= {*classes.columns}
    count = task.rows.columns[0].key
    assert sum(report.by_class(site)[count].sum() for site in sites.index) == classes[count].sum()
    with pytest.raises(InputError, match="Did you mean 'north'"):
        report.by_class("nort")


def test_intervals_and_screening_are_columns(classifier):
    report = classifier.report
    north, scores = report.by_site().loc["north"], report["stages"][-1]["sites"]["north"]
    assert [north["accuracy_low"], north["accuracy_high"]] == scores["intervals"]["accuracy"]
    assert north["screening_missed"] == report["details"]["sites"]["north"]["screening"]["missed"]


def test_users_text_stays_text_and_subgroups_get_rows(simulate):
    write_site(Path("data/north"), {"<img src=x>": 50, "red": 50}, sex="F")
    report = simulate("data", {"subgroups": ["sex"]}, method="simplecil")
    assert "<img" not in report._repr_html_()
    assert "&lt;img src=x&gt;" in report._repr_html_()
    tested = report["sites"]["north"]["splits"]["test"]
    assert report.by_subgroup()["n"].to_dict() == {("sex", "female"): tested}


def test_a_run_that_stopped_at_once_has_empty_frames(workspace):
    with (store := Workspace(workspace)).claim("early"):
        store.create("early", {})
    report = fedsim.report()
    assert "early," in shown(report)
    frames = report.by_site(), report.by_class(), report.by_stage(), report.by_subgroup()
    assert all(frame.empty for frame in frames)
