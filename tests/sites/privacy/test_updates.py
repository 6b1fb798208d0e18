"""Hospitals that come back, or erase a patient, under their own budget."""

import json
import shutil
from collections import Counter

import pytest

from server.planning.options import Options
from server.runs import descent
from sites.cases.history import hashed
from sites.client.kit import account_of
from sites.client.site import Site
from sites.privacy import account
from tests.helpers import EXACT, loosen
from tests.server.runs.clinic import add, cases_of, model_of, reported
from tests.sites.client.asking import configure


@pytest.fixture
def data(crowd, tmp_path):
    return shutil.copytree(crowd, tmp_path / "crowd")


def update(hospitals, run=None):
    return hospitals.report(descent.update(run, None, 0.05, Options(), hospitals.launcher))


@pytest.fixture
def paid(monkeypatch):
    """What each patient's cases have cost, counted where they are read and not by the account."""
    costs, read = Counter(), set()
    release, cases = account.Account.release, Site._data.func

    def reading(site):
        data = cases(site)
        load = data.cases

        def spy(chosen, classes):
            read.update((site._spec.name, hashed(case)) for case in chosen)
            return load(chosen, classes)

        object.__setattr__(data, "cases", spy)
        return data

    def releasing(self, *asked):
        read.clear()
        said, receipt = release(self, *asked)
        costs.update(dict.fromkeys(read, receipt.charge.cost))
        return said, receipt

    monkeypatch.setattr(Site, "_data", property(reading))
    monkeypatch.setattr(account.Account, "release", releasing)
    return costs


def test_new_patients_teach_with_a_budget_of_their_own_and_nobody_pays_twice(deploy, data, paid):
    hospitals = deploy(data=data)
    parent = hospitals.run()
    (allowance,) = account_of(hospitals.kits["north"]).allowances().values()
    had_taught = {who: cost for who, cost in paid.items() if cost > 0.93 * allowance.cost}
    add(data / "north", {"red": 40, "blue": 40})
    add(data / "north", {"red": 30}, "2024", patient="red{index}")  # These have spent theirs.
    add(data / "east", {"blue": 1})
    child = update(hospitals)

    assert child["turns"] == [*parent["order"], "north"]
    assert 40 < child["stages"][-1]["cases"] < 75
    assert (child["change"]["news"], hospitals.spent()) == ({}, dict.fromkeys(hospitals.kits, 8))
    assert child["change"]["review"]["sites"].keys() == {*parent["order"]}
    teachers = {who for who, cost in paid.items() if cost > 0.93 * allowance.cost}
    assert len(teachers) > len(had_taught) + 40
    assert max(paid.values()) <= allowance.cost
    for site in hospitals.kits:
        free = ("query.consent", "query.unmask")
        assert [e.kind for e in hospitals.sent(site) if not e.spent and e.kind not in free] == []

    # A second update of the same parent finds those patients spent.
    add(data / "north", {"green": 60}, "2025")
    sibling = update(hospitals, parent["run"])
    assert 28 < sibling["stages"][-1]["cases"] < 60
    assert max(paid.values()) <= allowance.cost
    assert update(hospitals, sibling["run"])["run"] == sibling["run"]
    assert "Too few new patients" in hospitals.notes[-1]


@pytest.mark.parametrize("exact", [True, False])
def test_a_hospital_erases_at_home_and_the_server_only_redoes_the_turns(
    deploy, data, command, tmp_path, monkeypatch, exact
):
    monkeypatch.setenv("FEDSIM_CACHE", str(cache := tmp_path / "own-cache"))
    hospitals = deploy(
        EXACT | {"privacy.exact_counts": exact, "method": "finetune", "train.epochs": 1}, data
    )
    for kit in hospitals.kits.values():
        configure(kit, loosen)
    hospitals.run()
    add(data / "east", {"green": 10, "blue": 10}, border=128)
    parent = update(hospitals)
    assert parent["change"]["trained"] == ["east"]
    case = next(
        c for c in cases_of(cache, parent["run"], "east") if c.split == "train" and "2023" in c.file
    )
    words = "erase", "--patient", case.patient_id, "--json"
    assert "must not reach its server" in command(*words, "--site", "east").err
    assert reported(command(*words, "--data", hospitals.kits["east"]))["runs"] == [parent["run"]]
    child = hospitals.report(descent.erase(parent["run"], None, Options(), hospitals.launcher))
    assert (child["change"]["erased"], child["change"]["trained"]) == (["east"], ["east"])
    assert child["stages"][-1]["cases"] == parent["stages"][-1]["cases"] - 1
    assert child["stages"][1]["rounds"] == parent["stages"][1]["rounds"]
    assert model_of(hospitals.workspace.folder, child) != model_of(
        hospitals.workspace.folder, parent
    )
    assert case.patient_id not in json.dumps([entry.header for entry in hospitals.sent("east")])


def test_a_run_with_noise_is_erased_from_the_cache_and_goes_on(simulate, data, command, tmp_path):
    parent = simulate(data, {"privacy.epsilon": 8})
    result = command("erase", "--site", "north", "--patient", "red1")
    assert (result.code, "No run is made" in result.err) == (0, True)
    assert "red1" not in {
        c.patient_id for c in cases_of(tmp_path / "cache", parent["run"], "north")
    }
    add(data / "north", {"red": 30, "green": 30})
    assert reported(command("update", "--json", "--margin", 100))["change"]["trained"] == ["north"]
    scored = reported(command("score", "--set", "positive=red", "--json"))
    assert scored["settings"]["positive"] == ["red"]
    assert command("export", "--to", "shared").code == 0
    assert command("finish", "shared", "--data", data, "--site", "north", "--to", "own").code == 0
    assert command("audit", "--data", data).code == 0
