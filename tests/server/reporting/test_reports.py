"""The report of a run, against the rows that its sites kept for each case."""

import csv
import json
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, roc_auc_score

import fedsim
from fedsim.errors import InputError
from server.reporting.export import write_export
from server.reporting.reports import compare_runs
from server.store.workspace import Workspace
from tests.helpers import for_method, write_site, write_table

ASKED = {"positive": "pale", "subgroups": ["Sex"], "save_case_scores": True, "split.test": 0.4}


@pytest.fixture(scope="module")
def scored(tmp_path_factory, tiny):
    """`pale` and `grey` look alike, so there are mistakes to count."""
    folder = tmp_path_factory.mktemp("scored")
    for name, year in (("north", "2015"), ("south", "2020")):
        site = folder / "data" / name
        rows = write_site(site, {"pale": 40, "grey": 30, "red": 10}, year, border=int(year) % 256)
        if name == "north":
            sexes = [{"sex": "FM"[index % 2]} for index in range(len(rows))]
            write_table(site / "labels.csv", [a | b for a, b in zip(rows, sexes, strict=True)])
    places = {"device": "cpu", "workspace": folder / "runs", "cache": folder / "cache"}

    def run(**settings):
        values = for_method(tiny, settings.get("method")) | ASKED | settings
        return fedsim.simulate(folder / "data", settings=values, **places)

    report = run(**{"train.epochs": 1, "min_class_size": 1})

    def rows(site, stage=2):
        path = folder / "cache" / "scores" / report["run"] / site / f"stage-{stage}.csv"
        return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))

    return SimpleNamespace(report=report, rows=rows, run=run, workspace=folder / "runs")


def accuracy(rows):
    return accuracy_score([row["label"] for row in rows], [row["answer"] for row in rows])


def test_merged_bins_leave_the_answers_and_the_missed_cancers_exact(scored):
    exact, merged = scored.report, scored.run(**{"train.epochs": 1})
    before, after = (report["details"]["pooled"] for report in (exact, merged))
    assert after["confusion"] == before["confusion"]
    assert after["classes"]["pale"]["auroc"] == pytest.approx(
        before["classes"]["pale"]["auroc"], abs=0.02
    )
    rows, screened = scored.rows("north") + scored.rows("south"), after["screening"]
    flagged = [(r["label"] == "pale", float(r["p(pale)"]) >= screened["threshold"]) for r in rows]
    assert screened["missed"] == flagged.count((True, False))
    assert screened["false_alarms"] == flagged.count((False, True))
    store = Workspace(scored.workspace)
    for row in store.load(merged["run"]).metrics:
        counts = [row.counts, *row.counts["subgroups"]["Sex"].values()]
        rankings = [r for each in counts for r in (each["screening"], *each["rankings"].values())]
        sides = [[*side.values()] for ranking in rankings for side in ranking.values()]
        sides += [[c["cases"] for c in each["confidence"] if c["cases"]] for each in counts]
        assert all(min(side) >= 3 for side in sides if side[1:])
    with store.claim(merged["run"]):  # The other tests look at the latest run.
        store.delete(merged["run"])


def test_scores_are_those_of_the_sites_own_rows(scored):
    report, rows = scored.report, scored.rows("north") + scored.rows("south")
    pooled, summary = report["details"]["pooled"], report["summary"]
    assert 0.3 < summary["final_accuracy"] == accuracy(rows) < 1
    truth = np.array([row["label"] == "pale" for row in rows])
    suspicion = np.array([float(row["p(pale)"]) for row in rows])
    area = roc_auc_score(truth, suspicion)
    assert pooled["classes"]["pale"]["auroc"] == pytest.approx(area, abs=0.01)
    flagged = suspicion >= pooled["screening"]["threshold"]
    assert pooled["screening"]["missed"] == (truth & ~flagged).sum()
    assert pooled["screening"]["false_alarms"] == (~truth & flagged).sum()
    balanced = []
    for own in map(scored.rows, report["order"]):
        right = [[r["answer"] == c for r in own if r["label"] == c] for c in report["classes"]]
        balanced.append(np.mean([np.mean(each) for each in right if len(each) >= 5]))
    assert summary["site_mean_balanced"] == pytest.approx(np.mean(balanced))
    before = accuracy(scored.rows("south", 1))
    assert summary["before_joining"] == pytest.approx(before)
    assert summary["forward_transfer"] == pytest.approx(before - 1 / 3)
    assert report["stages"][0]["waiting"]["accuracy"] == before
    changes = report["details"]["sites"]["south"]["changes"]
    gain = changes["on_joining"]["accuracy"]["difference"]
    assert gain == pytest.approx(accuracy(scored.rows("south")) - before)
    assert changes["since_joining"] is None


def test_the_model_card_leads_with_the_mean_over_sites(scored, tmp_path):
    write_export(Workspace(scored.workspace), scored.report["run"], tmp_path / "model")
    card, summary = (tmp_path / "model" / "MODEL_CARD.md").read_text(), scored.report["summary"]
    assert f"within a site is {100 * summary['site_mean_balanced']:.1f} (" in card
    assert (
        f"2 sites. Always giving one answer scores {100 * summary['site_mean_constant']:.1f}"
        in card
    )
    worst = summary["worst_site_balanced"]
    assert (f"lowest at {worst['site']}" in card) == (
        worst["score"] < summary["site_mean_balanced"]
    )


def test_subgroups_come_from_the_sites_that_have_the_column(scored):
    subgroups = scored.report["details"]["pooled"]["subgroups"]["Sex"]
    women = [row for row in scored.rows("north") if int(row["file"][-7:-4]) % 2 == 0]
    assert list(subgroups["groups"]) == ["female", "male"]
    own = subgroups["groups"]["female"]
    assert (own["n"], own["accuracy"]) == (len(women), accuracy(women))
    assert subgroups["withheld"] == len(scored.rows("south"))
    assert (own["sites"], subgroups["not_recorded"]) == (["north"], ["south"])


def test_missed_cases_are_given_for_each_site_and_stage(scored):
    report = scored.report
    missed = []
    for stage in (1, 2):
        pale = [row for row in scored.rows("north", stage) if row["label"] == "pale"]
        missed.append(sum(row["answer"] != "pale" for row in pale))
        own = report["stages"][stage - 1]["sites"]["north"]
        assert own["missed"]["pale"] == {"n": len(pale), "missed": missed[-1]}
    threshold = own["screening"]["threshold"]
    assert own["screening"]["missed"] == sum(float(row["p(pale)"]) < threshold for row in pale)
    north, south = report["details"]["sites"].values()
    change = north["class_changes"]["since_joining"]["pale"]
    assert change["missed"] == {"before": missed[0], "after": missed[1], "of": len(pale)}
    assert (north["history"]["state"], south["history"]["state"]) == ("compared", "latest")
    then, now = (accuracy(scored.rows("north", stage)) for stage in (1, 2))
    assert north["history"]["best"]["accuracy"]["below"] == pytest.approx(max(then - now, 0))
    assert report["negative"] == ["grey", "red"]


@pytest.fixture
def uneven(tmp_path):
    """`south` knows no patient, has a class too small to teach, and a ward for each image."""
    write_site(tmp_path / "uneven" / "north", {"red": 30, "green": 30}, "2015")
    south = tmp_path / "uneven" / "south"
    rows = write_site(south, {"red": 15, "green": 15, "blue": 4}, "2020")
    for row in rows:
        row["ward"] = f"ward {row.pop('patient_id')}"
    write_table(south / "labels.csv", rows)
    return south.parent


def test_images_without_an_id_are_labelled_and_not_called_patients(uneven, simulate, command):
    asked = {"positive": "red", "subgroups": "ward", "min_class_size": 5, "split.folds": 2}
    report = simulate(uneven, asked, method="simplecil")
    last, sites = report["stages"][-1], report["sites"]
    assert [(s["patients"], s["split_by_image"]) for s in sites.values()] == [
        (60, False),
        (0, True),
    ]
    assert [(s["unit"], s["patients"], s["split_by_image"]) for s in last["sites"].values()] == [
        ("patients", sites["north"]["splits"]["test"], False),
        ("images", None, True),
    ]
    assert (last["pooled"]["unit"], last["pooled"]["split_by_image"]) == (
        "patients or images",
        True,
    )
    assert (report["fold"], report["negative"]) == ({"number": 1, "of": 2}, ["green"])
    assert last["pooled"]["screening"]["left_out"] == last["pooled"]["missed"]["blue"]["n"]
    text = command("report").out
    for sentence in (
        "All test cases pooled at the end, in % (split by image at south)",
        "fold 1 of 2",
        "Counted as negative: green.",
        "has not learnt blue",
        "Not recorded at north.",
        "Recorded at south, but in no row",
    ):
        assert sentence in text


def test_listed_runs_can_be_told_apart(federation, simulate, command):
    for settings in ({"split.folds": 2}, {"split.folds": 2, "split.fold": 2}, {"positive": "red"}):
        simulate(federation, settings, method="simplecil")
    rows = [line for line in command("runs").out.splitlines() if "simplecil" in line]
    remarks = ["fold 1 of 2, positive=[]", "fold 2 of 2, positive=[]", 'positive=["red"]']
    assert [remark in row for remark, row in zip(remarks, rows, strict=True)] == [True] * 3


def test_the_report_tells_what_was_sent_and_names_no_case(scored, command):
    report = scored.report
    sent = report["sites"]["south"]["sent"]
    assert sent["class averages"] == 3 * 24 * 4
    assert report["summary"]["bytes_sent"] > sum(sent.values())
    similarity = np.array(report["prototypes"]["similarity"])
    assert len(report["prototypes"]["labels"]) == 6
    assert similarity.diagonal() == pytest.approx(np.ones(6))
    stored = (scored.workspace / "fedsim.db").read_bytes() + json.dumps(report).encode()
    assert b"images/" not in stored
    assert scored.rows("north")[0]["patient_id"].encode() not in stored
    text = command("report", report["run"], "--workspace", scored.workspace).out
    screening = report["details"]["pooled"]["screening"]
    assert f"{screening['missed']} of {screening['positive']}" in text
    assert "By Sex" in text


def test_runs_are_paired_only_on_the_same_split(scored):
    report, store = scored.report, Workspace(scored.workspace)
    same, other = (scored.run(method="simplecil", seed=seed) for seed in (0, 1))
    change = compare_runs(store, report["run"], same["run"])["pooled"]["accuracy"]
    ends = [each["summary"]["final_accuracy"] for each in (same, report)]
    assert [change["before"], change["after"]] == ends
    paired, apart = (compare_runs(store, same["run"], each["run"]) for each in (same, other))
    assert (paired["paired"], apart["paired"]) == (True, False)
    assert paired["pooled"]["accuracy"]["interval"] == pytest.approx([0, 0], abs=0.06)
    assert np.ptp(apart["pooled"]["accuracy"]["interval"]) > 0.25
    assert report["fingerprints"]["data"] == other["fingerprints"]["data"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"positive": "palle"}, "Did you mean 'pale'"),
        ({"positive": ["pale", "grey", "red"]}, "every class"),
        ({"subgroups": "age"}, "names 'age', but no site's table"),
    ],
)
def test_unknown_classes_and_columns_are_refused_before_training(scored, settings, message):
    with pytest.raises(InputError, match=message):
        scored.run(**settings)
