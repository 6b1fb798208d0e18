import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

import fedsim
from fedsim.errors import InputError
from fedsim.io.paths import last_names
from fedsim.statistics.moments import scatter_matrix
from server.store.workspace import Workspace
from sites.cases.state import RunState
from tests.helpers import artefact, write_site


def manifest_of(made, site):
    return RunState(made.cache, made.report["run"], site).manifest()


def held_out(made, site):
    return manifest_of(made, site).select("test")


def check_confusions(made):
    model, run = fedsim.load_model(made.model), Workspace(made.workspace).load(made.report["run"])
    last = [row for row in run.metrics if row.stage == run.metrics[-1].stage]
    assert len(last) == len(made.report["order"])
    for row in last:
        cases = held_out(made, row.site)
        answers = model.predict(made.data / row.site / case.file for case in cases)
        ours = Counter((c.label, a["label"]) for c, a in zip(cases, answers, strict=True))
        theirs = row.counts["confusion"]
        assert ours == {(true, said): n for true in theirs for said, n in theirs[true].items()}
        assert sum(bool(a["unfamiliar"]) for a in answers) == (row.counts["unfamiliar"] or 0)


def test_predict_flags_the_patients_that_the_run_did(classifier):
    site, details = classifier.data / "east", classifier.report["details"]
    rows = fedsim.load_model(classifier.model).predict(
        site / case.file for case in held_out(classifier, "east")
    )
    theirs = details["sites"]["east"]["screening"]
    flagged = theirs["positive"] - theirs["missed"] + theirs["false_alarms"]
    assert 0 < sum(row["positive"] for row in rows) == flagged < len(rows)


def test_an_export_gives_the_runs_own_answers(classifier):
    assert 0.4 < classifier.report["summary"]["final_accuracy"] < 0.9
    check_confusions(classifier)


def test_written_masks_give_the_runs_own_dice(segmenter, tmp_path):
    model, scores = fedsim.load_model(segmenter.model), segmenter.report["stages"][-1]["sites"]
    cases, site = held_out(segmenter, "east"), segmenter.data / "east"
    rows = model.predict([site / case.file for case in cases], masks=tmp_path / "masks")
    for name, value in {"red": 1, "green": 2}.items():
        dice = []
        for case, row in zip(cases, rows, strict=True):
            true = np.array(Image.open(site / case.mask)) == value
            found = np.array(Image.open(row["mask"])) == 1 + model.classes.index(name)
            assert found.sum() == row["structures"][name]
            if true.any():
                dice.append(2 * (true & found).sum() / (true.sum() + found.sum()))
        assert np.mean(dice) == pytest.approx(scores["east"]["structures"][name]["dice"], abs=2e-3)
    assert scores["east"]["dice"] > 0.1


def test_an_export_holds_no_scatter_matrix(classifier):
    sent = artefact(classifier.workspace, classifier.report["run"], "stage-1")
    shapes = {tensor.shape for tensor in load_file(classifier.model / "model.safetensors").values()}
    triangles = [tensor for name, tensor in sent.items() if name.endswith(".scatter")]
    scatters = {form.shape for each in triangles for form in (each, scatter_matrix(each))}
    assert len(scatters) == 4
    assert not scatters & shapes


def test_the_card_has_the_measured_results_and_keeps_names_as_text(
    command, simulate, federation, tmp_path
):
    write_site(federation / "[x](y)", {"red": 10, "<b>|": 10, "rare": 2})
    report = simulate(federation, method="simplecil")
    assert command("export", "--to", "model").code == 0
    card = (tmp_path / "model" / "MODEL_CARD.md").read_text(encoding="utf-8")
    pooled = report["stages"][-1]["pooled"]
    assert f"| **All sites** | {pooled['n']} | - | - | - | {100 * pooled['accuracy']:.1f}" in card
    assert r"\[x\](y) had too few patients to teach rare" in card
    assert r"\<b\>\|" in card
    assert "cannot tell that an image is unfamiliar" in card


def test_the_card_of_a_fold_split_by_image_says_so(command, simulate, federation, tmp_path):
    for settings, name in (({}, "whole"), ({"split.folds": 3, "split.by": "image"}, "fold")):
        simulate(federation, settings, method="simplecil")
        assert command("export", "--to", name).code == 0
        card = (tmp_path / name / "MODEL_CARD.md").read_text(encoding="utf-8")
        title, _, rest = card.partition("\n")
        results = rest.partition("## Limits")[0]
        assert ("fold 1 of 3" in title, "split by image" in results) == (name == "fold",) * 2


def test_export_overwrites_nothing_and_needs_a_finished_run(
    command, classifier, workspace, tmp_path
):
    shutil.copytree(classifier.workspace, workspace)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "manifest.json").write_text("mine")
    assert "exists already" in command("export", "--to", "mine").err
    assert (tmp_path / "mine" / "manifest.json").read_text() == "mine"
    Workspace(workspace).update(classifier.report["run"], status="failed")
    result = command("export", "--to", "new")
    assert (result.code, "has not finished" in result.err) == (2, True)
    assert not (tmp_path / "new").exists()


def test_an_own_method_must_be_the_one_that_trained(
    command, simulate, federation, tmp_path, monkeypatch
):
    file = tmp_path / "mine.py"
    file.write_text(
        "from fedsim.methods.baselines.simplecil import SimpleCil\nclass Mine(SimpleCil): ...\n"
    )
    simulate(federation, method="mine.py:Mine")
    assert command("export", "--to", "model").code == 0
    assert (
        json.loads(Path("model/manifest.json").read_text())["settings"]["method"] == "mine.py:Mine"
    )
    monkeypatch.setenv("FEDSIM_METHOD_FILE", str(file))
    assert fedsim.load_model("model").classes
    file.write_text(file.read_text() + "1 / 0\n")
    with pytest.raises(InputError, match="is not the code that trained"):
        fedsim.load_model("model")


def rewrite(**changes):
    def change(folder):
        record = json.loads((folder / "manifest.json").read_text())
        (folder / "manifest.json").write_text(json.dumps(record | changes))

    return change


def flip_a_bit(folder):
    content = bytearray((folder / "model.safetensors").read_bytes())
    content[-5] ^= 1
    (folder / "model.safetensors").write_bytes(content)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (shutil.rmtree, "is not an exported model"),
        (lambda folder: (folder / "model.safetensors").unlink(), "damaged: cannot read model"),
        (lambda folder: (folder / "manifest.json").unlink(), "damaged: cannot read manifest"),
        (lambda folder: (folder / "manifest.json").write_bytes(b"{\xff"), "is not JSON"),
        (lambda folder: (folder / "manifest.json").write_text("[]"), "names no format"),
        (flip_a_bit, "not the file that was exported"),
        (rewrite(classes=["slate", "red", "ash", "blue"]), "has been changed"),
        (rewrite(format=3), "from a newer fedsim"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused(classifier, tmp_path, harm, message):
    harm(shutil.copytree(classifier.model, tmp_path / "model"))
    with pytest.raises(InputError, match=message):
        fedsim.load_model(tmp_path / "model")


def test_the_backbone_may_move_but_not_change(classifier, tiny_weights, tmp_path):
    moved, image = shutil.copytree(tiny_weights, tmp_path / "vit"), classifier.data / "east/images"
    there = fedsim.load_model(classifier.model, backbone=moved).predict(image / "000.png")
    assert there == fedsim.load_model(classifier.model).predict(image / "000.png")
    weights = load_file(tiny_weights / "model.safetensors")
    save_file(weights | {"cls_token": weights["cls_token"] + 1}, moved / "model.safetensors")
    with pytest.raises(InputError, match="another backbone"):
        fedsim.load_model(classifier.model, backbone=moved)


def test_an_export_holds_no_full_path_and_only_its_machine_finds_the_weights(
    classifier, tiny_weights, tiny_clip, command, monkeypatch, tmp_path
):
    above = tiny_weights.parent.name.encode()
    assert [file.name for file in classifier.model.iterdir() if above in file.read_bytes()] == []
    assert tiny_weights.name in (classifier.model / "MODEL_CARD.md").read_text()
    image = classifier.data / "east/images/000.png"
    asked = ["zero-shot", classifier.model, image, "--prompt", "red", "--prompt", "ash", "--json"]
    here = command(*asked)
    assert here.code == 0
    monkeypatch.setenv("FEDSIM_PATHS", str(tmp_path / "another machine"))
    for flag, folder in (("--backbone", tiny_weights), ("--clip", tiny_clip)):
        refused = command(*asked)
        assert (refused.code, f"Give {flag} a copy" in refused.err) == (2, True)
        asked += [flag, folder]
    assert command(*asked).out == here.out


def test_an_export_is_written_though_its_paths_cannot_be_remembered(
    classifier, command, monkeypatch, tmp_path, caplog
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEDSIM_PATHS", str(tmp_path / "file"))
    assert command("export", "--to", "model", "--workspace", classifier.workspace).code == 0
    assert "Set FEDSIM_PATHS" in caplog.text


def test_only_full_paths_are_shortened():
    full = ["/home/a b/vit", r"C:\Users\a\vit", r"\\nas\a\vit", "~/vit", "local-dir:/a/vit"]
    others = ["facebook/dinov2-small", "hf-hub:a/b", "ViT-B/32", 3, None]
    assert last_names({"a": {"b": full + others}}) == {"a": {"b": ["vit"] * 5 + others}}
