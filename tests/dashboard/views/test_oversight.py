"""Returns, descent, drift and external validation, in real runs whose course the test has set."""

import re
import shlex
import shutil
from copy import deepcopy

import pytest
from sqlalchemy import delete

from dashboard.blocks import Chart, Notice, Table
from dashboard.reading import moments, timeline
from dashboard.render.document import html_report, parts
from dashboard.runs import Runs
from dashboard.views import findings, forgetting, overview, sent, state
from dashboard.views.oversight import descent, drift, external
from dashboard.views.several import comparison
from server.reporting.reports import build_report
from server.store import Workspace, tables
from tests.dashboard.scenes import MARKED_UP, by_the_calendar, run_command, simulate
from tests.dashboard.views.test_sentences import words
from tests.helpers import for_method, set_flags, write_masked_federation, write_masked_site
from tests.server.runs.clinic import add, cases_of

pytestmark = pytest.mark.slow

WORSE = "Made worse by an update"


def rows(blocks, name):
    (table,) = (block for block in blocks if isinstance(block, Table) and block.name == name)
    return table.rows


def points(report, name):
    """On the overview's curve: where, how high, whether it is solid, and whether it has a ring."""
    chart = next(b.chart for b in overview.curves(report, "accuracy") if isinstance(b, Chart))
    data = next(layer.data for layer in chart.layer if "number" in layer.data)
    own = data[data.hospital == name]
    return list(zip(own.turn, own.score, own.since >= 0, own.returned, strict=True))


def all_text(workspace, report):
    text = " ".join(words(blocks) for _, blocks in parts(Runs(workspace), report))
    assert not re.search(r"\b(None|nan)\b(?! of)", text)
    return text


@pytest.fixture
def copy(life, workspace):
    return Workspace(shutil.copytree(life.workspace.folder, workspace))


def test_an_update_is_one_point_with_a_ring_for_those_who_came_back(life):
    scores = [stage["sites"]["north"]["accuracy"] for stage in life.harmed["stages"]]
    turns, heights, _, rings = zip(*points(life.harmed, "north"), strict=True)
    assert turns[2:] == ("Update 1", "Update 2")
    assert (heights, rings) == ((*scores[:2], *scores[3:]), (False, False, True, True))
    *_, solid, rings = zip(*points(life.harmed, MARKED_UP), strict=True)
    assert (solid, rings) == ((False, True, True, True), (False, False, True, False))
    (north, _) = rows(forgetting.turn_by_turn(life.harmed, "accuracy"), "turns")
    assert tuple(cell.value for cell in north[1:]) == heights


def test_a_worse_run_is_marked_wherever_it_is_shown_and_is_not_the_default(life):
    runs = Runs(life.workspace)
    assert runs.default() == life.updated["run"]
    for report in (life.updated, life.harmed):
        harmed = report is life.harmed
        assert (WORSE in words(state.identity(report))) == harmed
        assert (WORSE in state.provenance(report).values()) == harmed
        assert (f"{WORSE}.'".encode() in html_report(runs, report["run"])) == harmed  # Its footer.
    methods = rows(comparison.side_by_side(life.first, runs.finished()), "methods")
    (marked,) = (row for row in methods if WORSE.lower() in row[0])
    assert marked[2].value == life.harmed["summary"]["site_mean_balanced"]


def test_a_fall_since_a_later_turn_is_told_even_if_the_first_was_lower(life):
    before, now = (life.harmed["stages"][at]["sites"][MARKED_UP] for at in (3, 4))
    (told,) = findings.below_best(life.harmed)
    figures = (f"{each['site_mean_balanced']:.1%}" for each in (now, before))
    assert "{} ({} against {} after turn 4)".format(MARKED_UP, *figures) in told
    assert MARKED_UP not in " ".join(findings.below_best(life.updated))
    assert "first turn" in next(findings.who_got_worse(life.harmed))


def test_the_line_of_descent_says_what_each_run_changed(life):
    blocks = list(descent.history(life.harmed))
    assert [row[2:] for row in rows(blocks, "lineage")] == [
        ["The first run.", None],
        [
            f"Brought up to date. Trained: north and {MARKED_UP}.",
            "No hospital lost more than 50 points.",
        ],
        ["Brought up to date. Trained: north.", f"{WORSE}, at north and {MARKED_UP}."],
    ]
    news = {row[0].name: row[1:3] for row in rows(descent.history(life.updated), "news")}
    assert news == {"north": [30, 0], MARKED_UP: [40, 0]}
    assert [row[1].name for row in rows(blocks, "every-turn")] == ["north", MARKED_UP] * 2 + [
        "north"
    ]
    assert re.findall("The images of (.+?) changed", words(blocks)) == [MARKED_UP]
    assert "before leaving" not in words(sent.account(life.harmed))


def test_a_deleted_ancestor_ends_the_line(life, copy):
    copy.delete(life.first["run"])
    first, *_ = rows(descent.history(build_report(copy, life.updated["run"])), "lineage")
    assert first[:3] == [life.first["run"], None, "It was deleted, so nothing earlier is known."]


def test_drift_is_told_for_its_own_month_and_its_own_model(life):
    runs = Runs(life.workspace)
    assert runs.watches(life.updated["run"]) == []
    (watch,) = runs.watches(life.first["run"])
    blocks = list(drift.watched(life.first, [watch]))
    assert not [block for block in blocks if isinstance(block, Notice)]
    assert re.findall(
        r"Earlier, the (\w+) .+? in (2\S+)\.", words(blocks).replace(".E", ". E")
    ) == [
        ("images", "2024-02"),
        ("model", "2024-02"),
    ]
    assert [row[1] for row in rows(blocks, "drift-1")] == [30, 20, 30]
    earlier = deepcopy(watch) | {"periods": watch["periods"][:2]}
    (alarm,) = (b for b in drift.watched(life.first, [earlier]) if isinstance(b, Notice))
    assert (alarm.tone, alarm.text[:8]) == ("warning", "2024-02:")


def test_a_validation_is_shown_only_for_its_method_and_while_its_runs_last(life, copy):
    found = Runs(copy).validation(life.first["run"])
    (north,) = (row for row in rows(external.validated(found), "external") if row[0] == "north")
    own = build_report(copy, found["repeats"][0]["alone"])
    assert north[2].value == own["stages"][-1]["sites"]["north"]["site_mean_balanced"]
    assert north[4].value == pytest.approx(north[1].value - north[2].value)
    assert north[5].value == pytest.approx(north[3].value - north[1].value)
    assert Runs(copy).validation(own["run"]) is None
    copy.delete(own["run"])
    assert Runs(copy).validation(life.first["run"]) is None


def test_a_private_runs_file_holds_nothing_that_its_statement_does_not_cover(life):
    def titles(report):
        return {title for title, _ in parts(Runs(life.workspace), report)}

    private = life.first | {"privacy": life.first["privacy"] | {"epsilon": 8}}
    assert titles(life.first) - titles(private) == {drift.TITLE, external.TITLE}


def test_each_period_has_its_place_and_its_latest_model(tiny, tmp_path):
    report = by_the_calendar(tmp_path, tiny)
    assert [(moment.label, list(moment.numbers)) for moment in timeline(report)] == [
        *(("2020 Q2", [1]), ("2020 Q3", [2]), ("2020 Q4", [])),
        *(("2021 Q1", [3]), ("2021 Q2", [4, 5])),
    ]
    scores = [stage["sites"]["south"]["accuracy"] for stage in report["stages"]]
    assert points(report, "south") == [
        ("2020 Q2", scores[0], False, False),
        ("2020 Q3", scores[1], False, False),
        ("2021 Q1", scores[2], True, False),
        ("2021 Q2", scores[4], True, True),
    ]
    assert moments(report)[-1].label == "Turns 4 to 5\n2021 Q2"
    assert b"Along the calendar" in html_report(
        Runs(Workspace(tmp_path / "workspace")), report["run"]
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"positive": ["ash"], "negative": ["grey", "blue"]},
        {"evaluation.every": 3},
        {"method": "local", "schedule.period": "year"},
        {"schedule.period": "month", "privacy.exact_counts": False},
    ],
)
def test_a_run_by_the_calendar_can_be_read_after_any_turn(tiny, tmp_path, settings):
    report = by_the_calendar(tmp_path, tiny, **settings)
    store = Workspace(tmp_path / "workspace")
    all_text(store, report)
    for done in range(report["stages_planned"] - 1, 0, -1):
        with store.writing() as session:
            session.execute(delete(tables.Metric).where(tables.Metric.stage > done))
            session.execute(delete(tables.Stage).where(tables.Stage.number > done))
        store.update(report["run"], status="interrupted")
        stopped = build_report(store)
        assert f"done {done} of {report['stages_planned']} turns" in words(
            state.unfinished(stopped)
        )
        all_text(store, stopped)
        for name, scores in stopped["stages"][-1]["sites"].items():
            spared = [told for told in findings.who_got_worse(stopped) if told.startswith("At ")]
            assert scores["n"] or name not in " ".join(spared)


def test_tests_with_noise_are_not_said_to_be_on_the_same_cases(tiny, tmp_path):
    for border, name in enumerate(("north", "south")):
        add(tmp_path / "pair" / name, {"red": 120, "ash": 120}, "2015", border=128 * border)
    settings = for_method(tiny, "simplecil") | {"method": "simplecil", "privacy.epsilon": 8}
    first = simulate(tmp_path, tmp_path / "pair", settings)
    add(tmp_path / "pair" / "north", {"red": 120, "ash": 120}, "2021")
    updated = run_command(tmp_path, "update", "--device", "cpu")
    store, same = Workspace(tmp_path / "workspace"), "tested on the same cases"
    assert [same in all_text(store, report) for report in (first, updated)] == [True, False]
    assert "today's test cases" not in all_text(store, updated)


def test_masks_that_come_back_have_every_page(tiny, tmp_path):
    data = write_masked_federation(tmp_path / "masks")
    first = simulate(tmp_path, data, tiny | {"task": "segmentation", "split.test": 0.5})
    site = data / first["order"][0]
    write_masked_site(tmp_path / "more", {"red": 1}, "2023", cases=40)
    shutil.copytree(tmp_path / "more", site, dirs_exist_ok=True)
    report = run_command(tmp_path, "update", "--device", "cpu")
    text = all_text(Workspace(tmp_path / "workspace"), report)
    assert ("Every turn" in text, "ccuracy" in text, "Are its risks" in text) == (
        True,
        False,
        False,
    )


def test_erasing_and_scoring_again_are_told_as_such(tiny, federation, tmp_path):
    first = simulate(tmp_path, federation, for_method(tiny, "simplecil"), method="simplecil")
    tested = next(
        c for c in cases_of(tmp_path / "cache", first["run"], "east") if c.split == "test"
    )
    run_command(tmp_path, "erase", "--site", "east", "--patient", tested.patient_id)
    report = run_command(tmp_path, "score", "--set", "positive=red")
    assert [row[2] for row in rows(descent.history(report), "lineage")][1:] == [
        "Patient data was erased at east. No hospital trained.",
        "Scored again. No hospital trained.",
    ]
    assert "Of an erased patient" in all_text(Workspace(tmp_path / "workspace"), report)


def test_the_offered_command_gives_the_external_validation(tiny, federation, tmp_path, command):
    settings, store = for_method(tiny, "simplecil"), Workspace(tmp_path / "workspace")
    report = simulate(tmp_path, federation, settings, method="simplecil")
    *_, offered = external.how_to_validate(Runs(store), report)
    done = command(*shlex.split(offered.line)[1:], *set_flags(settings), "--seeds", "1")
    assert done.code == 0, done.err
    assert Runs(store).validation(report["run"])["sites"].keys() == {*report["order"]}
