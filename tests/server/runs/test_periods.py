"""Turns that go by the calendar."""

import pytest

from sites.client.scoring import Scorer
from sites.client.site import Site
from tests.helpers import set_flags
from tests.server.runs.clinic import add, cases_of, edit, model_of, reported

YEARLY = {"schedule.period": "year", "train.epochs": 1}


@pytest.fixture
def years(tmp_path):
    data = tmp_path / "years"
    for acquired in ("2019-02-01", "2020-11-30", "2022-05-17"):
        add(data / "north", {"red": 9, "green": 9}, acquired)
    for acquired in ("2020-03-09", "2022-12-01"):
        add(data / "east", {"green": 9, "blue": 9}, acquired, border=128)
    return data


def test_no_turn_trains_or_calibrates_on_anything_dated_later(simulate, years, monkeypatch):
    seen, train, validate = [], Site._cases, Scorer.validation

    def training(site, split, classes):
        cases = site._training if split == "train" else site._manifest.validation(site._number)
        seen.append((site._request.stage, {case.acquired.year for case in cases}))
        return train(site, split, classes)

    def calibrating(scorer, taught):
        cases = validate(scorer, taught)
        seen.append((seen[-1][0], {case.acquired.year for case in cases}))
        return cases

    monkeypatch.setattr(Site, "_cases", training)
    monkeypatch.setattr(Scorer, "validation", calibrating)
    report = simulate(years, YEARLY)
    turns = [(stage["site"], stage["period"], stage["scored"]) for stage in report["stages"]]
    assert turns == [
        ("north", "2019", True),
        ("north", "2020", True),
        ("east", "2020", True),
        ("north", "2022", False),
        ("east", "2022", True),
    ]
    latest = {
        stage: max(y for own, each in seen if own == stage for y in each) for stage, _ in seen
    }
    assert latest == {1: 2019, 2: 2020, 3: 2020, 4: 2022, 5: 2022}
    assert report["stages"][-1]["training"]["adapters"] == {"north": 1, "east": 1}
    cases = sum(site["splits"]["train"] for site in report["sites"].values())
    assert sum(stage["cases"] for stage in report["stages"]) == cases


def test_a_later_period_does_not_change_an_earlier_stage(simulate, years):
    whole = simulate(years, YEARLY)
    for site in years.iterdir():
        edit(site, lambda row: row if row["acquired"] < "2021" else None)
    early = simulate(years, YEARLY)
    for ours, theirs in zip(early["stages"], whole["stages"][:3], strict=True):
        assert ours["rounds"] == theirs["rounds"]
        assert ours["validation"] == pytest.approx(theirs["validation"], abs=1e-4)


@pytest.mark.parametrize(("period", "first"), [("quarter", "2019 Q1"), ("month", "2019-02")])
def test_cases_that_are_too_few_for_their_period_wait_for_the_next(
    simulate, years, tmp_path, period, first
):
    add(years / "north", {"red": 2}, "2019-08-01", split="train")
    report = simulate(years, {"schedule.period": period}, method="simplecil")
    own = [stage for stage in report["stages"] if stage["site"] == "north"]
    days = [
        c.acquired
        for c in cases_of(tmp_path / "cache", report["run"], "north")
        if c.split == "train"
    ]
    assert (len(own), own[0]["period"]) == (3, first)
    assert own[1]["cases"] == 2 + sum(day.year == 2020 for day in days)


def test_an_update_and_a_newcomer_go_on_along_the_calendar(simulate, years, command, workspace):
    parent = simulate(years, {"schedule.period": "year"}, method="simplecil")
    assert "Every score equals" in command("repeat").err
    for acquired in ("2024", "2023"):
        add(years / "north", {"red": 9}, acquired)
    child = reported(command("update", parent["run"], "--json"))
    assert [stage["period"] for stage in child["stages"][5:]] == ["2023", "2024"]
    for acquired in ("2021", "2025"):
        add(years / "west", {"red": 9, "blue": 9}, acquired, border=60)
    joined = reported(command("join", "west", "--json"))
    assert [stage["period"] for stage in joined["stages"][7:]] == ["2024", "2025"]
    assert model_of(workspace, reported(command("withdraw", "west", "--json"))) == model_of(
        workspace, child
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"schedule": "listed"}, "needs the schedule chronological"),
        ({"privacy.epsilon": 8}, "no noise covers the dates"),
        ({"schedule.period": "week"}, "'year', 'quarter' or 'month'"),
        ({}, "needs the date of every case"),
    ],
)
def test_what_cannot_go_by_the_calendar_is_refused(years, command, tiny, settings, cause):
    edit(years / "east", lambda row: row | {"acquired": ""} if "blue-0" in row["file"] else row)
    result = command("run", "--data", years, *set_flags(tiny | YEARLY | settings))
    assert (result.code, cause in result.err) == (2, True), result.err
