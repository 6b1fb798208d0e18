"""External validation, against the sites' own case scores and a model that never met the site."""

import csv
import json
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import fedsim
from dashboard.runs import Runs
from fedsim.errors import RunError
from server.compare.validation.record import latest_validation
from server.store import Workspace
from sites.client.site import Site
from tests.helpers import set_flags, write_masked_federation, write_site

ORDER = ["north", "east", "west"]
QUICK = ("--method", "simplecil", "--set", "save_case_scores=true")


@pytest.fixture
def trio(tmp_path):
    """`pale` and `grey` look alike, so that models differ. Only west has blue."""
    folder = tmp_path / "trio"
    write_site(folder / "north", {"pale": 12, "grey": 12, "red": 12}, "2015")
    write_site(folder / "east", {"pale": 12, "grey": 12, "red": 12}, "2018", border=120)
    write_site(folder / "west", {"pale": 12, "red": 12, "blue": 12}, "2021", border=250)
    return folder


@pytest.fixture
def validate(command, trio, tiny):
    def run(*arguments, data=trio, code=0, name="validate"):
        flags = ["--data", data, "--devices", "cpu", *set_flags(tiny | {"train.epochs": 1})]
        result = command(name, *flags, *arguments)
        assert result.code == code, result.err
        return json.loads(result.out) if "--json" in arguments else result

    return run


def cases_of(tmp_path, runs, site, stage):
    files = (tmp_path / "cache/scores" / run / site / f"stage-{stage}.csv" for run in runs)
    return [case for file in files for case in csv.DictReader(file.read_text().splitlines())]


def balanced(cases, labels=None):
    labels = labels or {case["label"] for case in cases}
    return np.mean([np.mean([c["answer"] == x for c in cases if c["label"] == x]) for x in labels])


@pytest.mark.slow
def test_each_site_is_scored_by_the_others_alone_and_joined(validate, tmp_path, workspace):
    found = validate(*QUICK, "--folds", "2", "--json", "--to", "out")
    assert len(Workspace(workspace).run_ids()) == 2 * (3 + 1)
    for place, (name, site) in enumerate(found["sites"].items()):
        own = [repeat["left_out"][place] for repeat in found["repeats"]]
        alone = [repeat["alone"] for repeat in found["repeats"]]
        cases = {
            "external": cases_of(tmp_path, own, name, 2),
            "alone": cases_of(tmp_path, alone, name, 3),
            "joined": cases_of(tmp_path, own, name, 3),
        }
        assert site["taught_by"] == [other for other in ORDER if other != name]
        assert len({tuple(sorted(c["file"] for c in each)) for each in cases.values()}) == 1
        assert site["units"] == len(cases["alone"]) == 36
        scores = {model: balanced(each) for model, each in cases.items()}
        assert {m: site[m]["site_mean_balanced"] for m in cases} == pytest.approx(scores)
        change, said = site["against_alone"], " ".join(site["sentences"])
        assert change["difference"] == pytest.approx(scores["external"] - scores["alone"])
        assert (change["paired"], site["on_joining"]["paired"]) == (True, True)
        assert f"balanced accuracy of {100 * scores['external']:.1f}% (" in said
        assert ("below the" in said) == (scores["external"] < scores["alone"] - 1e-9)
        assert ("Joining raises" in said) == (scores["joined"] > scores["external"] + 1e-9)
        assert site["unmet"] == ({"blue": 2} if name == "west" else {})
        if name == "west":
            shared = balanced(cases["external"], ["pale", "red"])
            assert site["shared"]["against_alone"]["after"] == pytest.approx(shared)
            assert site["external"]["classes"]["blue"]["sensitivity"] == 0
            assert "The others did not teach blue," in said
            assert f"On the shared diagnoses it scores {100 * shared:.1f}%" in said

    assert found["summary"][-1].startswith("At west, diagnoses that the others did not teach")
    lines = csv.DictReader((tmp_path / "out/validation.csv").read_text().splitlines())
    table = {(line["site"], line["figure"]): line for line in lines}
    assert (
        float(table["west", "on_joining"]["low"])
        == found["sites"]["west"]["on_joining"]["interval"][0]
    )
    assert found["summary"][0] in (tmp_path / "out/validation.txt").read_text()
    assert json.loads((tmp_path / "out/validation.json").read_text()) == found

    store = Workspace(workspace)
    assert latest_validation(store) == latest_validation(store, store.run_ids()[0]) == found
    assert latest_validation(store, found["repeats"][0]["alone"]) is None
    store.delete(found["repeats"][1]["alone"])
    assert latest_validation(store) is None


@pytest.mark.slow
def test_nothing_of_a_site_steers_the_model_that_is_tested_there(
    validate, trio, tmp_path, simulate, command
):
    """The same answers come from a federation that never had it."""
    found = validate("--seeds", "1", "--set", "save_case_scores=true", "--json")
    run = found["repeats"][0]["left_out"][list(found["sites"]).index("east")]
    expected = cases_of(tmp_path, [run], "east", 2)
    shutil.move(trio / "east", tmp_path / "east")
    simulate(trio, {"train.epochs": 1})
    assert command("export", "--to", "model").code == 0

    model = fedsim.load_model("model", device="cpu")
    assert len(expected) > 5
    for case in expected:
        (row,) = model.predict(tmp_path / "east" / case["file"])
        own = {name: float(case[f"p({name})"]) for name in ("pale", "grey", "red", "blue")}
        assert row["probabilities"] == pytest.approx(own, abs=2e-3)


@pytest.mark.slow
def test_it_reuses_runs_resumes_and_leaves_out_what_failed(validate, monkeypatch, workspace):
    validate(*QUICK[2:], "--seeds", "1", "--methods", "simplecil,local", name="compare")
    plan = validate(*QUICK, "--seeds", "1", "--dry-run", "--json")
    assert [job["row"] for job in plan if job["run"]] == ["west left out", "each site alone"]

    def spoil(error):
        def train(site, request, tensors, honest=Site.train):
            if request.settings["seed"] == 1 and request.scope.sites == ["north", "west"]:
                raise error
            return honest(site, request, tensors)

        return train

    asked = (*QUICK, "--seeds", "2")
    with monkeypatch.context() as patch:
        patch.setattr(Site, "train", spoil(KeyboardInterrupt()))
        assert "goes on from here" in validate(*asked, code=130).err
    states = Counter(job["state"] for job in validate(*asked, "--dry-run", "--json"))
    assert states == {"finished": 4, "stopped": 1, "new": 3}
    with monkeypatch.context() as patch:
        patch.setattr(Site, "train", spoil(RunError("spoilt")))
        found = validate(*asked, "--json", code=1)
    assert (found["seeds"], found["failed"]) == ([0], ["east left out, seed 1"])
    found = validate(*asked, "--json")
    assert (found["seeds"], found["sites"]["east"]["taught_by"]) == ([0, 1], ["north", "west"])
    assert len(Workspace(workspace).run_ids()) == 8


@pytest.mark.slow
def test_its_runs_do_not_become_the_latest(validate, trio, simulate, workspace):
    own = simulate(trio, method="simplecil", seed=5)["run"]
    validate(*QUICK, "--seeds", "1")
    assert Workspace(workspace).load_finished(None).id == own
    assert Runs(Workspace(workspace)).default() == own


@pytest.mark.slow
def test_the_sites_of_one_hospital_are_left_out_together(validate, trio):
    entries = "".join(f'[sites.{name}]\nhospital = "city"\n' for name in ("north", "west"))
    (trio / "federation.toml").write_text(entries)
    found = validate(*QUICK, "--seeds", "1", "--json")
    teachers = {name: site["taught_by"] for name, site in found["sites"].items()}
    assert teachers == {"north": ["east"], "west": ["east"], "east": ["north", "west"]}
    assert "The sites of one hospital are left out together: city." in found["notes"]
    assert found["summary"][0].startswith("No site has enough test patients")


@pytest.mark.slow
def test_outlines_are_validated_too(validate, tmp_path):
    data = write_masked_federation(tmp_path / "masks")
    asked = ("--task", "segmentation", "--folds", "2", "--set", "save_case_scores=true")
    found = validate(*asked, "--json", data=data)
    east, runs = found["sites"]["east"], [repeat["left_out"][0] for repeat in found["repeats"]]
    for model, stage in (("external", 1), ("joined", 2)):
        cases = [case for case in cases_of(tmp_path, runs, "east", stage) if case["dice"]]
        dice = {
            name: np.mean([float(case["dice"]) for case in cases if case["structure"] == name])
            for name in ("red", "green")
        }
        assert east[model]["dice"] == pytest.approx(np.mean([*dice.values()]), abs=1e-5)
    assert east["shared"]["on_joining"]["after"] == pytest.approx(dice["red"], abs=1e-5)
    assert (east["unmet"], east["on_joining"]["paired"]) == ({"green": 2}, True)
    assert "did not teach green, so their model outlines none" in " ".join(east["sentences"])
    assert "Alarms, in %" in validate(*asked, data=data).out


@pytest.mark.slow
@pytest.mark.parametrize("exact", [True, False])
def test_a_private_model_is_validated_with_its_caveats(validate, exact):
    asked = ("--set", "privacy.epsilon=8", "--set", f"privacy.exact_counts={exact}")
    found = validate(*asked, "--folds", "2", "--json")
    notes = " ".join(found["notes"])
    for site in found["sites"].values():
        for said in (text for text in site["sentences"] if text.startswith("Joining")):
            assert f" {100 * site['joined']['site_mean_balanced']:.1f}%" in said
    assert "differential privacy at epsilon 8" in notes
    assert ("cannot be paired" in notes) != exact == found["sites"]["north"]["gain"]["paired"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--method", "fedavg"), "Under the method 'fedavg' all hospitals train at once"),
        (("--method", "dcrm-vit", "--schedule", "joint"), "Under the schedule joint"),
        (("--method", "local"), "has no model for a hospital that it has not met"),
        (("--set", "evaluation.every=2"), "must be tested just before its turn"),
        (("--set", "schedule.period=year"), "would lie among those of the others"),
    ],
)
def test_what_cannot_leave_a_hospital_out_is_refused(validate, workspace, arguments, message):
    assert message in validate(*arguments, code=2).err
    assert not workspace.exists()


def test_one_hospital_is_refused(validate, trio):
    entries = "".join(f'[sites.{name}]\nhospital = "city"\n' for name in ORDER)
    (trio / "federation.toml").write_text(entries)
    assert "needs two hospitals or more, and 'trio' has only city" in validate(code=2).err


def test_hospitals_without_a_shared_class_are_refused(validate, tmp_path):
    write_site(tmp_path / "apart/north", {"red": 8, "green": 8}, "2015")
    write_site(tmp_path / "apart/south", {"blue": 8, "grey": 8}, "2018")
    assert "No two hospitals share a class" in validate(data=tmp_path / "apart", code=2).err


def test_reading_a_result_needs_no_workspace_and_no_torch(workspace):
    assert latest_validation(Workspace(workspace)) is None
    code = "import sys, server.compare.validation.record; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
