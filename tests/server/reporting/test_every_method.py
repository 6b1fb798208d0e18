"""Exporting and withdrawing hold for other methods and tasks than the default."""

import json
import shutil

import pytest

from fedsim.errors import InputError
from tests.helpers import write_federation, write_masked_federation
from tests.server.reporting.test_export import check_confusions
from tests.server.runs.test_membership import substance

pytestmark = pytest.mark.slow
QUICK = {"train.epochs": 1}


@pytest.mark.parametrize(
    ("method", "schedule"),
    [("dk-ddil", "listed"), ("dcrm-vit", "joint"), ("ranpac", "listed"), ("pooled", "joint")],
)
def test_an_export_gives_the_runs_own_answers(export_run, method, schedule):
    check_confusions(export_run(write_federation, QUICK, method=method, schedule=schedule))


def test_a_method_that_is_told_the_site_has_no_export(export_run):
    with pytest.raises(InputError, match="is told which site"):
        export_run(write_federation, QUICK, method="local")


@pytest.mark.parametrize(
    ("method", "task"),
    [("dcrm-vit", "classification"), ("ranpac", "classification"), ("routed", "segmentation")],
)
def test_retraining_without_the_first_site_gives_the_run_that_never_had_it(
    simulate, command, tmp_path, workspace, method, task
):
    data = (write_masked_federation if task == "segmentation" else write_federation)(tmp_path / "f")
    simulate(data, QUICK, method=method, task=task)
    shutil.rmtree(data / "north")
    result = command("withdraw", "north", "--retrain", "--json")
    assert result.code == 0, result.err
    never = simulate(data, QUICK, method=method, task=task)
    assert substance(json.loads(result.out), workspace) == substance(never, workspace)
