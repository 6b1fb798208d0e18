"""A hospital finishes a private model at home."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import fedsim
from fedsim.api import Model
from fedsim.io.export import CARD, MANIFEST, Export
from fedsim.privacy.guarantee import guarantee
from fedsim.tensors import section
from sites.cases.state import RunState
from sites.inference.finish.finishing import finish
from sites.inference.finish.hospital import Place
from sites.inference.finish.summary import finished_card
from sites.inference.trained import TrainedModel
from tests.helpers import artefact, set_flags, write_masked_federation, write_site

LISTED = {"privacy.classes": ["blue", "green", "red"]}
LITTLE_NOISE = {"privacy.epsilon": 100, "split.validation": 0.25, "split.test": 0.25}


@pytest.fixture(scope="module")
def private(export_run):
    """Only east has blue."""

    def write(folder):
        write_site(folder / "north", {"red": 44, "green": 30}, "2015")
        write_site(folder / "east", {"red": 20, "green": 20, "blue": 20}, "2019", border=128)

    return export_run(write, LITTLE_NOISE | LISTED | {"positive": "red"})


@pytest.fixture(scope="module")
def north(private, tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("finished"), files_in(private.cache)
    own = finish(Export.read(private.model), Place(private.data, "north", private.cache))
    own.export.write(folder, finished_card(own.export.manifest, own.result))
    return SimpleNamespace(folder=folder, result=own.result, export=own.export, before=before)


def files_in(cache):
    paths = (path for part in ("accounts", "runs") for path in (cache / part).rglob("*"))
    return {path: path.read_bytes() for path in paths if path.is_file()}


def cases_of(made, split, site="north"):
    return RunState(made.cache, made.report["run"], site).manifest().select(split)


def test_finishing_spends_nothing_and_leaves_no_state(private, north):
    assert north.before
    assert files_in(private.cache) == north.before


def test_the_scores_are_those_of_predict_on_the_runs_test_cases(private, north):
    cases = cases_of(private, "test")
    files = [private.data / "north" / case.file for case in cases]
    for name, folder in (("shared", private.model), ("finished", north.folder)):
        rows, scores = fedsim.load_model(folder).predict(files), north.result["models"][name]
        pairs = list(zip(rows, cases, strict=True))
        right = [row["label"] == case.label for row, case in pairs]
        assert (scores["n"], scores["accuracy"]) == (len(cases), sum(right) / len(cases))
    # The shared model's counts are too rough for a threshold. The finished one has its own.
    missed = sum(case.label == "red" and not row["positive"] for row, case in pairs)
    assert scores["screening"]["threshold"] is not None
    assert scores["screening"]["missed"] == missed
    gain, models = north.result["gains"]["shared"]["accuracy"], north.result["models"]
    assert gain["difference"] == pytest.approx(
        models["finished"]["accuracy"] - models["shared"]["accuracy"]
    )
    assert gain["paired"]
    assert gain["interval"][0] < gain["difference"] < gain["interval"][1]


def test_it_learns_a_class_that_the_federation_did_not_list(private, tmp_path):
    write_site(tmp_path / "north", {"red": 20, "ash": 20})
    shared = Export.read(private.model)
    settings = shared.manifest.settings | {"positive": []}
    shared = Export(shared.manifest.model_copy(update={"settings": settings}), shared.tensors)
    own = finish(shared, Place(tmp_path / "north"))
    assert own.export.manifest.classes == [*shared.manifest.classes, "ash"]
    assert own.result["models"]["finished"]["classes"]["ash"]["sensitivity"] > 0.5


def test_the_others_speak_for_a_class_that_it_lacks_unless_they_get_no_weight(private, north):
    def blue_in(numbers, weight):
        tensors = north.export.tensors | {"home.weights": torch.tensor([weight])}
        model = Model(TrainedModel(replace(north.export, tensors=tensors), device="cpu"))
        files = [private.data / "east" / "images" / f"{n:03d}.png" for n in numbers]
        return sum(row["probabilities"]["blue"] for row in model.predict(files))

    assert blue_in(range(40, 50), 0.3) > 5 > blue_in(range(10), 0.3)
    assert blue_in(range(40, 50), 0.0) == 0


def test_its_own_part_is_what_a_run_of_the_site_alone_learns(
    private, north, simulate, tmp_path, workspace
):
    shutil.copytree(private.data / "north", tmp_path / "one" / "north")
    settings = LITTLE_NOISE | {"privacy.epsilon": "none", "split.version": 3, "min_class_size": 1}
    alone = artefact(workspace, simulate(tmp_path / "one", settings)["run"])
    own = section("home.own", north.export.tensors)
    assert own.keys() == alone.keys()
    assert all(torch.equal(own[name], alone[name]) for name in own)


def test_a_finished_model_claims_no_guarantee(private, north):
    assert guarantee(Export.read(private.model).manifest.settings)["epsilon"] == 100
    manifest = json.loads((north.folder / MANIFEST).read_text(encoding="utf-8"))
    assert (manifest["finished_at"], guarantee(manifest["settings"])["epsilon"]) == ("north", None)
    for text in (json.dumps(manifest), (north.folder / CARD).read_text(encoding="utf-8")):
        assert "no privacy guarantee, and must stay in that hospital" in text
        assert "has differential privacy" not in text


def test_a_sites_folder_and_its_kit_give_the_same_model_on_another_machine(
    private, north, command, tiny, tmp_path, monkeypatch
):
    own = shutil.copytree(private.data / "north", tmp_path / "ours")
    flags = set_flags(tiny | LISTED)
    command("deploy", "init", "server", "--data", private.data, "--address", "localhost:1", *flags)
    folder = [own, "--site", "north", "--backbone", tiny["backbone.name"]]
    for to, data in (("a", folder), ("b", ["server/kits/north"])):
        monkeypatch.setenv("FEDSIM_PATHS", str(tmp_path / f"paths-{to}"))
        shown = command("finish", private.model, "--data", *data, "--to", to, "--json")
        assert json.loads(shown.out) == north.result, shown.err
        assert "must stay in that hospital" in shown.err
        assert fedsim.load_model(to).predict(own / "images" / "000.png")[0]["label"] == "red"
    assert not (tmp_path / "server" / "kits" / "north" / "ledger.jsonl").exists()
    assert not (tmp_path / "server" / "kits" / "north" / "account").exists()


def test_it_keeps_to_the_runs_cases_that_the_site_still_lists(private, north, tmp_path):
    own = shutil.copytree(private.data / "north", tmp_path / "north")
    gone, table = cases_of(private, "train")[0].file, own / "labels.csv"
    shutil.copy(private.data / "east" / "images" / "000.png", own / "new.png")
    rows = [row for row in table.read_text().splitlines() if gone not in row]
    table.write_text("\n".join([*rows, "new.png,red,new,2020"]))
    result = finish(Export.read(private.model), Place(own, cache=private.cache)).result
    assert result["training_cases"] == north.result["training_cases"] - 1
    assert result["validation"]["n"] == north.result["validation"]["n"]
    assert result["models"]["finished"]["n"] == north.result["models"]["finished"]["n"]


def test_a_class_that_may_be_a_cancer_is_not_learnt(private, command, tmp_path, caplog):
    write_site(tmp_path / "north", {"red": 12, "green": 12, "slate": 12})
    shown = command("finish", private.model, "--data", "north", "--to", "ours")
    assert "does not say whether slate counts as red" in caplog.text
    assert "flags nobody for screening" in shown.out
    manifest = Export.read(tmp_path / "ours").manifest
    assert ("slate" in manifest.classes, manifest.screening_threshold) == (False, None)


def test_what_cannot_be_finished_is_refused(private, north, export_run, command, tmp_path):
    plain = export_run(
        lambda folder: write_site(folder / "north", {"red": 6, "green": 6}), method="simplecil"
    )
    shutil.copytree(private.data / "north", tmp_path / "west")
    write_site(tmp_path / "east", {"red": 2})
    for model, arguments, reason in [
        (plain.model, [plain.data], "'simplecil' learnt this one without noise"),
        (north.folder, [private.data, "--site", "north"], "finished at north already"),
        (private.model, [private.data, "--site", "nort"], "Did you mean 'north'"),
        (private.model, [private.data], "Name the one that finishes the model with --site"),
        (private.model, ["west"], "not by 'west'. If it is one of them, give its name"),
        (private.model, [plain.data, "--site", "east"], "has no site 'east'"),
        (private.model, ["east"], "Too few training patients"),
        (private.model, ["nowhere"], "is not a folder"),
    ]:
        shown = command("finish", model, "--to", "ours", "--data", *arguments)
        assert (shown.code, reason in shown.err) == (2, True), shown.err
    assert not (tmp_path / "ours").exists()
    shown = command("finish", private.model, "--data", "nowhere", "--to", north.folder)
    assert "exists already" in shown.err


def test_evaluate_scores_only_a_members_test_cases(private, north, command):
    folder, tested = private.data / "north", len(cases_of(private, "test"))
    for model, cache, assumed in [
        (private.model, [], ["north"]),
        (private.model, ["--cache", private.cache], []),
        (north.folder, [], []),
    ]:
        result = json.loads(command("evaluate", model, folder, *cache, "--json").out)
        assert (result["pooled"]["n"], result["assumed"]) == (tested, assumed)
    assert result["pooled"]["accuracy"] == north.result["models"]["finished"]["accuracy"]
    assert "taken for those of its run" in command("evaluate", private.model, folder).out


def test_evaluate_warns_of_a_member_under_another_name(private, command):
    shown = command("evaluate", private.model, shutil.copytree(private.data / "north", "ours"))
    assert "cannot recognise every image that the model learnt from at north" in shown.out


@pytest.mark.slow
def test_a_segmenter_is_finished_too(export_run, command, tmp_path):
    settings = {"privacy.epsilon": 100, "train.learning_rate": 0.02, "train.repeats": 2}
    made = export_run(write_masked_federation, settings, task="segmentation")
    place = "--data", made.data, "--site", "north", "--cache", made.cache
    result = json.loads(command("finish", made.model, *place, "--to", "ours", "--json").out)
    assert (result["taught"], fedsim.load_model("ours").classes) == (["red"], ["red", "green"])
    assert result["models"]["finished"]["dice"] > 0.6
    again = json.loads(command("evaluate", "ours", made.data / "north", "--json").out)
    assert again["pooled"]["dice"] == pytest.approx(result["models"]["finished"]["dice"], abs=1e-3)
    shown = command("predict", "ours", made.data / "north" / "1.png", "--attention", "looks")
    assert (shown.code, len([*(tmp_path / "looks").iterdir()])) == (0, 1)
