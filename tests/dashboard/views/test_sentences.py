"""The pages' sentences, against answers that the test made up and counts by itself."""

import re

import numpy as np
import pytest

from dashboard.blocks import Chart, Columns, Table
from dashboard.render.document import parts
from dashboard.render.formats import markup
from dashboard.runs import Runs
from dashboard.views import findings, forgetting, hospital, inside, overview
from dashboard.views.several import gains
from fedsim.metrics.intervals import FEWEST_PATIENTS
from server.store.workspace import Workspace
from tests.dashboard.invented import CLASSES, answering, random_hospitals, record

CANCER = {"positive": ["cancer"]}
VARIANTS = [
    {},
    CANCER,
    CANCER | {"method": "local"},
    CANCER | {"evaluation.every": 3},
    CANCER | {"method": "pooled"},
    {"split.folds": 5, "split.fold": 2},
]


@pytest.fixture
def store(workspace):
    return Workspace(workspace)


def words(blocks):
    texts = []
    for block in blocks:
        if isinstance(block, Columns):
            texts += map(words, block.columns)
        elif not isinstance(block, Chart):
            texts.append(markup(block).replace("><", "> <").striptags())
    return " ".join(texts)


def names(text):
    return set(re.findall(r"\bh\d\b", text))


def only(sentences, phrase):
    return next((sentence for sentence in sentences if phrase in sentence), "")


@pytest.fixture(scope="module", params=range(30))
def scene(request, tmp_path_factory):
    """About every third run is unfinished."""
    rng, settings = np.random.default_rng(request.param), VARIANTS[request.param % len(VARIANTS)]
    hospitals = random_hospitals(rng)
    done = int(rng.integers(1, len(hospitals) + 1)) if rng.random() < 1 / 3 else None
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("FEDSIM_DATABASE_URL", raising=False)
        store = Workspace(tmp_path_factory.mktemp("invented"))
    report = record(store, hospitals, settings, done)
    last = len(report["stages"]) - 1
    joined = hospitals if settings.get("method") == "pooled" else hospitals[: last + 1]
    return store, report, joined, last


@pytest.mark.parametrize("scene", range(8), indirect=True)
def test_every_page_is_drawn_and_only_patients_are_called_patients(scene):
    store, report, *_ = scene
    pages = {title: words(blocks) for title, blocks in parts(Runs(store), report)}
    assert not re.search(r"\b(None|nan)\b(?! of)", " ".join(pages.values()))
    for name, site in report["sites"].items():
        if report["stages"][-1]["sites"][name]["n"]:
            assert bool(re.search(r"\d patient", pages[name])) != site["split_by_image"]
            assert ("split by image" in pages[name]) == site["split_by_image"]


def test_a_hospital_is_called_unharmed_only_if_no_miss_was_added(scene):
    _, report, joined, last = scene
    told = list(findings.who_got_worse(report))
    earlier = list(enumerate(joined[: last if report["stages"][-1]["pooled"]["n"] else 0]))
    rises = {
        (each.name, label): (each.missed(turn, label), each.missed(last, label))
        for turn, each in earlier
        for label in CLASSES
        if each.missed(last, label) > each.missed(turn, label)
    }
    harmed, spared = {name for name, _ in rises}, names(only(told, "no diagnosis is missed"))
    assert not harmed & spared
    assert harmed <= names(" ".join(s for s in told if "rose" in s or "fell" in s or "worse" in s))
    assert names(" ".join(told)) == {each.name for each in joined[:last]}
    said = [
        (name, label, *counts)
        for label, places in re.findall(r", misses of (\w+) rose at ([^.]*)", " ".join(told))
        for name, *counts in re.findall(r"(h\d) \(from (\d+) to (\d+)", places)
    ]
    assert all(rises[name, label] == (int(a), int(b)) for name, label, a, b in said)
    grave = {key for key in rises if key[1] in report["settings"]["positive"]}
    assert grave <= {(name, label) for name, label, *_ in said}


def test_those_short_of_their_best_are_those_that_the_heat_map_shows(scene):
    _, report, joined, last = scene
    if report["settings"]["evaluation"]["every"] == 1:
        short = {
            each.name
            for turn, each in enumerate(joined[:last])
            if each.units >= FEWEST_PATIENTS
            and max(map(each.accuracy, range(turn, last))) > each.accuracy(last)
        }
        text = words(forgetting.turn_by_turn(report, "accuracy"))
        assert set(re.findall(r"(h\d) \([\d.]+% against", text)) == short
    for table in (b for b in forgetting.since_joining(report) if isinstance(b, Table)):
        if table.name == "forgetting":
            assert [row[0].name for row in table.rows] == report["order"]


def test_the_worst_hospital_is_one_that_can_be_judged(scene):
    _, report, joined, last = scene
    tested = [each for each in joined if report["stages"][-1]["sites"][each.name]["n"]]
    judged = {h.name: h.balanced_accuracy(last) for h in tested if h.counted}
    told = list(findings.where_worst(report))
    lowest = {name for name, value in judged.items() if value < min(judged.values()) + 1e-9}
    assert names(only(told, "is lowest")) == (lowest if lowest != set(judged) else set())
    assert names(only(told, "too small")) == {each.name for each in tested} - set(judged)


def test_the_verdict_on_the_baseline_has_the_side_of_the_figures(scene):
    _, report, joined, last = scene
    for each in (each for each in joined if report["stages"][-1]["sites"][each.name]["n"]):
        *within, _, told = findings.how_well(report, report["stages"][-1]["sites"][each.name])
        if each.counted:
            own, constant = each.balanced_accuracy(last), 1 / len(each.counted)
            assert f"balanced accuracy of {own:.1%}" in within[0]
            assert f"score {constant:.1%}." in within[1]
            side = int(np.sign(round(own - constant, 9)))
            assert re.search(["scores the same", "better|higher", "worse|lower"][side], within[1])
        else:
            assert "too few test cases" in " ".join(within)
        baseline = max(np.mean(each.labels == label) for label in CLASSES)
        side = int(np.sign(round(each.accuracy(last) - baseline, 9)))
        assert f"score {baseline:.1%}." in told
        assert re.search(["scores the same", "better|higher", "worse|lower"][side], told)
        assert each.units >= FEWEST_PATIENTS or "more than chance" not in told


def test_the_overview_leads_with_the_mean_over_hospitals(scene):
    _, report, joined, last = scene
    judged = [h for h in joined if h.counted and report["stages"][-1]["pooled"]["n"]]
    if judged:
        first = next(overview.summary(report)).lines[0]
        mean = np.mean([each.balanced_accuracy(last) for each in judged])
        figure = float(re.search(r"balanced accuracy of ([\d.]+)%", first)[1])
        assert figure == pytest.approx(100 * mean, abs=0.051)
        assert (f"over {len(judged)} of them" in first) == (len(judged) > 1)


def test_a_gain_is_told_for_each_hospital_and_over_all_folds(store):
    def run(method, fold, north, south):
        hospitals = [
            answering("north", [40, 40, 2], *[north] * 2),
            answering("south", [20, 20, 0], *[south] * 2),
            answering("tiny", [9, 2, 0], *[[0, 0, 0]] * 2),
        ]
        for each in hospitals:
            each.answers.append(each.answers[-1])
        settings = {"method": method, "split.folds": 2, "split.fold": fold}
        return record(store, hospitals, settings, run_id=f"{method}-{fold}")

    def told(report, name):
        return words(hospital.results(report, name, Runs(store).gain(report)))

    report = run("routed", 1, [4, 4, 2], [5, 5, 0])
    assert "--method local" in words(gains.how_to_compare(Runs(store), report))
    run("local", 1, [20, 20, 0], [4, 4, 0])
    assert not list(gains.how_to_compare(Runs(store), report))
    assert "Joining changes this hospital's balanced accuracy by +40.0" in told(report, "north")
    assert "50.0% alone, 90.0% joined. That is a gain, by more" in told(report, "north")
    assert "80.0% alone, 75.0% joined. That could be chance." in told(report, "south")
    assert "Joining changes" not in told(report, "tiny")
    run("routed", 2, [8, 8, 2], [20, 20, 0])
    run("local", 2, [20, 20, 0], [0, 0, 0])
    assert "90.0% alone, 37.5% joined. That is a loss" in told(report, "south")
    text = words(gains.each_hospital(report, Runs(store).gain(report)))
    assert "Over 2 folds, joining changes a hospital's" in text
    assert re.search("north50.0%85.0%.* tiny[^%]*too small to judge .*70.0%61.[23]%", text)


def test_missed_cancers_are_told_although_accuracy_is_level(store):
    cairo = answering("cairo", [80, 35, 25], [15, 7, 5], [10, 12, 5], has_ids=False)
    other = answering("other", [20, 20, 20], [5, 5, 5], [5, 5, 5])
    for run, settings in {"screened": CANCER, "plain": {}}.items():
        text = words(overview.summary(record(store, [cairo, other], settings, run_id=run)))
        assert "misses of cancer rose at cairo (from 7 to 12 of 35 cases)" in text
        assert "no diagnosis is missed" not in text


def test_screening_and_the_likeliest_answer_are_told_apart(store):
    north = answering("north", [20, 40, 20], [4, 15, 0], cases_each=2)
    report = record(store, [north], CANCER | {"target_sensitivity": 0.995})
    likeliest, screening = findings.misses(report, report["details"]["pooled"])
    assert "misses 15 of 40 cases of cancer" in likeliest
    assert "99.5%. It misses 7 of 20 patients with cancer" in screening
    assert "false alarm for 2 of 20 without" in screening
    tables = {b.name: b for b in hospital.results(report, "north", None) if isinstance(b, Table)}
    assert [cell.number for cell in tables["screening"].rows[0][3:5]] == [7, 2]


def test_a_model_far_under_the_baseline_is_called_worse(store):
    report = record(store, [answering("north", [83, 43, 0], [70, 18, 0])])
    assert "30.2% (95% CI" in words(overview.summary(report))
    assert "65.9%. Against that, the model scores worse" in words(overview.summary(report))


def test_a_small_hospital_that_flags_all_its_healthy_does_not_look_best(store):
    small = answering("small", [2, 7, 0], *[[2, 0, 0]] * 2)
    large = answering("large", [40, 40, 0], *[[15, 15, 0]] * 2)
    text = words(overview.summary(record(store, [small, large], CANCER)))
    assert "too small to judge at small (9 patients)" in text
    assert "flags everyone without cancer at small (2 patients)" in text


def test_many_images_of_few_patients_make_no_curve(store):
    report = record(store, [answering("north", [30, 30, 0], [5, 5, 0], cases_each=12)])
    assert "too small for ROC and calibration" in words(hospital.results(report, "north", None))


def test_the_router_is_not_praised_for_hospitals_that_it_cannot_pick(store):
    hospitals = [answering(name, [10, 10, 0], *[[0, 0, 0]] * 3) for name in ("a", "b", "c")]
    first, second = (
        words(inside.workings(record(store, hospitals, done=n, run_id=f"r{n}"))) for n in (1, 2)
    )
    assert "Only a has had a turn" in first
    assert "picks the true one" not in first
    assert "for 20 of 40 test images. That leaves out 20 images" in second
