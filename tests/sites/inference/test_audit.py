"""`fedsim audit`. The tiny backbone gives 48 features, and most sites here have fewer cases."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import fedsim
from server.store import Workspace
from tests.helpers import ROOT, for_method, repeat_the_noise, write_masked_federation, write_site

NOISY = {"privacy.epsilon": 8}


def write_pair(folder, cases=20):
    """Nothing tells the classes apart, so all that a model learns is who was there."""
    write_site(folder / "north", {"ash": cases, "slate": cases}, "2015")
    write_site(folder / "east", {"ash": cases, "slate": cases}, "2019", border=128)
    return folder


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny):
    def make(settings, cases):
        folder = tmp_path_factory.mktemp("audited")
        data, places = write_pair(folder / "data", cases), ("workspace", "cache")
        places = {name: folder / name for name in places}
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("FEDSIM_DATABASE_URL", raising=False)
            repeat_the_noise(patch)
            run = fedsim.simulate(data, settings=tiny | settings, device="cpu", **places)["run"]
        return SimpleNamespace(
            data=data, run=run, flags=("--workspace", places["workspace"]), **places
        )

    return make


@pytest.fixture(scope="module")
def exact(made, tiny_clip):
    return made({"zero_shot.model": str(tiny_clip)}, 25)


@pytest.fixture(scope="module")
def private(made):
    return made(NOISY, 50)


@pytest.fixture
def audit(command):
    def run(data, *flags):
        result = command("audit", "--data", data, "--device", "cpu", "--json", *flags)
        assert result.code == 0, result.err
        return json.loads(result.out)

    return run


def contents(*folders):
    return {
        file: file.read_bytes() for each in folders for file in each.rglob("*") if file.is_file()
    }


def test_the_leak_of_a_run_without_noise_is_found_in_every_scatter_matrix(audit, command, exact):
    result = audit(exact.data, *exact.flags)
    assert (list(result["sites"]), result["ceiling"]) == (["north", "east"], None)
    for site in result["sites"].values():
        assert (site["auc"], site["verdict"], site["verified"]) == (1.0, "leak", True)
        assert site["members"] + site["non_members"] == 50
        for name in ("router", "head.1", "head.2", "head.final", "clip"):
            assert site["tests"][f"scatter:{name}"]["auc"] == 1.0
        assert site["tests"]["scatter:adapted_head"]["auc"] > 0.8  # It has only 24 features.
        assert site["tests"]["loss:own"]["auc"] > 0.7
    shown = command("audit", "--data", exact.data, *exact.flags).out
    assert re.search(r"north +leak +\d+ +\d+ +1\.00 \(0\.\d\d to 1\.00\) +too few to tell", shown)
    assert "evidence, not proof" in shown
    assert "No privacy guarantee" in shown


def test_a_run_with_heavy_noise_is_not_flagged(audit, simulate, tmp_path, monkeypatch):
    repeat_the_noise(monkeypatch)
    simulate(data := write_pair(tmp_path / "pair", 60), {"privacy.epsilon": 0.5})
    result = audit(data)
    for site in result["sites"].values():
        assert list(site["tests"]) == ["mean:router.centre", "loss", "loss:own"]
        assert site["verdict"] == "none found"
    assert 0.5 < result["ceiling"]["auc"] < 0.6
    assert f"AUC above {result['ceiling']['auc']:.2f}" in result["notes"][-1]


def test_it_changes_no_workspace_and_spends_nothing(audit, private):
    watched = private.workspace, *(private.cache / name for name in ("accounts", "runs", "splits"))
    before = contents(*watched)
    assert audit(private.data, *private.flags)["sites"]["north"]["verified"]
    assert contents(*watched) == before


@pytest.mark.parametrize(
    ("method", "task", "found"),
    [
        ("dk-ddil", "classification", {"mean:prototypes", "loss:own"}),
        ("dcrm-vit", "classification", {"scatter:router", "mean:router", "loss:own"}),
        ("simplecil", "classification", {"mean:prototypes", "loss:own"}),
        ("ranpac", "classification", {"scatter:head", "mean:head", "loss:own"}),
        ("finetune", "classification", {"loss:own"}),
        ("local", "classification", None),
        ("pooled", "classification", None),
        ("routed", "segmentation", {"scatter:router", "mean:router", "loss:own"}),
        ("fedprox", "segmentation", set()),
    ],
)
def test_each_method_is_tested_on_what_it_stores(audit, simulate, tmp_path, method, task, found):
    data = tmp_path / "pair"
    write_pair(data, 12) if task == "classification" else write_masked_federation(data)
    brief = for_method({"train.epochs": 1}, method, task)
    simulate(
        data, brief, method=method, task=task, schedule=None if method != "dcrm-vit" else "listed"
    )
    tests = next(iter(audit(data)["sites"].values()))["tests"]
    assert "loss" in tests
    assert found is None or tests.keys() == found | {"loss"}
    scatters = [
        own["auc"] for name, own in tests.items() if re.match("scatter:(router|head)", name)
    ]
    assert scatters == [1.0] * len(scatters)
    assert found is not None or len(scatters) == 4


def test_a_joint_router_is_tested_by_its_means(audit, simulate, tmp_path):
    data = write_pair(tmp_path / "pair")
    simulate(data, {"train.epochs": 1}, method="dcrm-vit", schedule="joint")
    for site in audit(data)["sites"].values():
        assert list(site["tests"]) == ["mean:model.router.familiar", "loss"]


def test_private_masks_are_tested(audit, simulate, tmp_path, monkeypatch):
    repeat_the_noise(monkeypatch)
    simulate(data := write_masked_federation(tmp_path / "masks"), NOISY, task="segmentation")
    for site in audit(data, "--cache", tmp_path / "new")["sites"].values():
        assert list(site["tests"]) == ["mean:router.centre", "loss", "loss:own"]


def test_an_own_method_gets_the_loss_tests_on_test_patients_alone(audit, simulate, tmp_path):
    manual = (ROOT / "docs/own-method.md").read_text(encoding="utf-8")
    Path("ridge.py").write_text(re.search(r"```python\n(.*?)```", manual, re.S)[1])
    report = simulate(data := write_pair(tmp_path / "pair"), method="ridge.py:Ridge")
    result = audit(data)
    assert list(result["sites"]["north"]["tests"]) == ["loss", "loss:own"]
    held_out = sum(site["non_members"] for site in result["sites"].values())
    assert held_out == report["stages"][-1]["pooled"]["n"]
    assert any("summed_features" in note for note in result["notes"])


def test_a_site_that_joined_from_another_folder_is_audited_too(audit, command, simulate, tmp_path):
    simulate(data := write_pair(tmp_path / "pair", 12))
    write_site(tmp_path / "west", {"ash": 12, "red": 12}, "2021")
    assert command("join", tmp_path / "west").code == 0
    for flags in ((), ("--cache", tmp_path / "new")):
        sites = audit(data, *flags)["sites"]
        assert {name: site["auc"] for name, site in sites.items()} == dict.fromkeys(
            ["north", "east", "west"], 1.0
        )


def test_a_hospital_audits_its_own_part(audit, exact, tmp_path):
    whole, own = audit(exact.data, *exact.flags), tmp_path / "own"
    shutil.copytree(exact.data / "east", own / "east")
    (own / "federation.toml").write_text('order = ["north", "east"]\n[sites.north]\njoined = 2015')
    (kit := tmp_path / "kit").mkdir()
    site = f"[site]\nname = 'east'\npath = '{own / 'east'}'"
    (kit / "site.toml").write_text(f"format = 1\nserver = 'localhost:1'\n{site}")
    for data in (own, own / "east", exact.data / "east", kit):
        part = audit(data, *exact.flags, "--cache", tmp_path / "new")
        assert (list(part["sites"]), part["not_audited"]) == (["east"], ["north"])
        assert part["sites"]["east"]["members"] == whole["sites"]["east"]["members"]
        assert part["sites"]["east"]["auc"] == 1.0


@pytest.mark.parametrize("superlink", [None, "localhost:1"])
def test_without_its_cache_a_private_run_is_split_again(audit, private, tmp_path, superlink):
    store = Workspace(shutil.copytree(private.workspace, tmp_path / "workspace"))
    store.update(private.run, options=store.load(private.run).options | {"superlink": superlink})
    known, rebuilt = audit(private.data), audit(private.data, "--cache", tmp_path / "new")
    for name, site in rebuilt["sites"].items():
        assert not site["verified"]
        assert site["auc"] == pytest.approx(known["sites"][name]["auc"], abs=0.01)
    assert "could not be verified" in " ".join(rebuilt["notes"])
    assert "could not be verified" not in " ".join(known["notes"])


@pytest.mark.parametrize("cache", [(), ("--cache", "new")])
@pytest.mark.parametrize("run", ["exact", "private"])
def test_other_data_is_refused(command, request, tmp_path, run, cache):
    write_site(tmp_path / "other" / "north", {"ash": 160, "slate": 4}, border=60)
    result = command("audit", "--data", "other", *request.getfixturevalue(run).flags, *cache)
    assert (result.code, result.out) == (2, "")
    assert "is not the data that north had in run" in result.err


def test_mistakes_are_named(command, exact, tmp_path):
    def refusal(*flags):
        result = command("audit", *exact.flags, *flags)
        assert (result.code, result.out) == (2, "")
        return result.err

    write_site(tmp_path / "other" / "west", {"ash": 2})
    assert "holds no site of run" in refusal("--data", "other")
    assert "is not a folder" in refusal("--data", "nowhere")
    assert "Give --backbone" in refusal("--data", exact.data, "--backbone", "nowhere")
    changed = shutil.copytree(exact.data, tmp_path / "changed") / "north" / "images"
    for image in sorted(changed.iterdir())[:1]:
        shutil.copy(tmp_path / "other/west/images/000.png", image)
    assert "000.png" in refusal("--data", "changed")


def test_a_workspace_of_an_older_release_is_audited_as_it_is(audit, command, tmp_path):
    shutil.copytree(ROOT / "tests/releases/0.2.0", tmp_path, dirs_exist_ok=True)
    write_site(tmp_path / "data" / "north", {"red": 10, "ash": 10}, "2015")
    write_site(tmp_path / "data" / "east", {"ash": 10, "slate": 10}, "2019", border=128)
    before = contents(tmp_path / "workspace")
    assert "Give --backbone" in command("audit", "--data", "data").err
    sites = audit("data", "--backbone", "backbone")["sites"]
    assert [site["auc"] for site in sites.values()] == [1.0, 1.0]
    assert contents(tmp_path / "workspace") == before
