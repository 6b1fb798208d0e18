"""Whole runs of `dcrm-vit`."""

import pytest

from fedsim.errors import InputError
from tests.helpers import outcome
from tests.server.runs.test_resume import stop_at_commit

DCRM = {"method": "dcrm-vit", "meta.rounds_per_epoch": 2, "train.learning_rate": 0.02}


def test_a_joint_run_is_one_stage_and_resumes(simulate, federation, workspace, monkeypatch):
    report = simulate(federation, DCRM, schedule="joint")
    [stage] = report["stages"]
    assert (stage["site"], len(stage["rounds"]), len(stage["sites"])) == (None, 6, 3)
    assert stage["rounds"][0]["inner_rate"] == 0.02 != stage["rounds"][-1]["inner_rate"]
    assert report["summary"]["final_balanced_accuracy"] > 0.9
    assert report["summary"]["forgetting"] is None
    stop_at_commit(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        simulate(federation, DCRM, schedule="joint")
    assert outcome(simulate(federation, resume=True), workspace) == outcome(report, workspace)


def test_in_turn_and_by_groups(simulate, federation):
    groups = {"north": "dark", "east": "light", "central": "light"}
    tables = (f"[sites.{site}]\ngroup = '{group}'\n" for site, group in groups.items())
    (federation / "federation.toml").write_text("".join(tables))
    report = simulate(federation, DCRM | {"router.by": "group"})
    assert [stage["site"] for stage in report["stages"]] == list(groups)
    assert report["summary"]["group_router_accuracy"] == 1
    assert report["summary"]["final_balanced_accuracy"] > 0.8


def test_a_method_of_turns_refuses_the_joint_schedule(simulate, federation):
    with pytest.raises(InputError, match=r"joint.*dcrm-vit"):
        simulate(federation, schedule="joint")
