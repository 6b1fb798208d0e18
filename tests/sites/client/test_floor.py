"""What a site says of itself describes no single patient."""

import json
import shutil

import pytest

from server.store import Workspace
from sites.cases.manifest import Manifest
from sites.gate.examination import Examination
from tests.helpers import write_site, write_table


@pytest.fixture
def data(tmp_path):
    """At `a`, all six blue images are of two patients."""
    rows = write_site(tmp_path / "data/a", {"red": 8, "green": 8, "blue": 6}, "2020-03-17")
    for index, row in enumerate(rows):
        row["split"] = "train" if index % 4 or row["label"] == "blue" else "test"
        row["patient_id"] = f"twin{index % 2}" if row["label"] == "blue" else row["patient_id"]
    write_table(tmp_path / "data/a/labels.csv", rows)
    write_site(tmp_path / "data/b", {"red": 8, "green": 8}, "2020-03-09", border=128)
    return tmp_path / "data"


def test_many_images_of_few_patients_teach_no_class(simulate, data):
    for floor, withheld in ((3, ["blue"]), (2, [])):
        report = simulate(data, {"min_class_size": floor}, method="simplecil")
        assert report["sites"]["a"]["withheld"] == withheld
        assert ("blue" in report["classes"]) == (not withheld)


def test_a_run_that_counted_cases_keeps_its_classes(simulate, data, command):
    make = Examination.manifest

    def as_stored(*arguments):
        return Manifest(**make(*arguments).model_dump(exclude={"floor_counts"}))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Examination, "manifest", as_stored)
        old = simulate(data, method="simplecil")["run"]
    for _ in ("with its cache", "without"):
        assert "blue" in json.loads(command("withdraw", "b", old, "--json").out)["classes"]
        shutil.rmtree("cache")


def test_only_the_month_leaves_and_a_simulation_still_orders_by_the_day(
    simulate, data, command, workspace
):
    report = simulate(data, method="simplecil")
    assert report["order"] == ["b", "a"]
    assert {site["joined"] for site in report["sites"].values()} == {"2020-03-01"}
    run = Workspace(workspace).load(report["run"])
    assert "2020-03-17" not in repr([run, *run.sites])
    assert "2020-03-17" in command("check", data).out
    (data / "federation.toml").write_text("sites.b.joined = 2020-03-12")
    report = simulate(data, method="simplecil", schedule="reverse")
    assert (report["order"], report["sites"]["b"]["joined"]) == (["a", "b"], "2020-03-12")
