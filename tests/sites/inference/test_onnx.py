"""An ONNX file answers as `predict` does, or is not written."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from scipy.special import expit, logit

import fedsim
from fedsim.errors import InputError
from fedsim.io.export import CARD, Export
from fedsim.methods.baselines import single
from fedsim.tasks.segmentation.gate import GATE
from sites.inference.finish.finishing import finish
from sites.inference.finish.hospital import Place
from sites.inference.finish.summary import finished_card
from sites.inference.portable import converting
from tests.docs.pages import blocks
from tests.helpers import ROOT, SIDE, start_python, write_federation
from tests.server.runs.test_volumes import VOLUME, write_volumes
from tests.sites.studies.views import BOTH, write_pair

ONNX = "export", "--format", "onnx"
QUICK = {"train.epochs": 1}
PRIVATE = {"privacy.epsilon": 100, "privacy.classes": ["blue", "green", "red"]}


class Portable:
    def __init__(self, folder):
        self.session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))
        stored = self.session.get_modelmeta().custom_metadata_map
        self.about = {key: json.loads(value) for key, value in stored.items()}

    def __call__(self, pixels):
        outputs = self.session.run(None, {"pixels": np.float32(pixels)})
        return dict(zip(self.about["outputs"], outputs, strict=True))


def resized(plane, width, height, how=Image.BICUBIC):
    return np.asarray(Image.fromarray(np.float32(plane)).resize((width, height), how))


def pictures(files):
    planes = [np.asarray(Image.open(file)).transpose(2, 0, 1) / 255 for file in files]
    return np.array([[resized(each, SIDE, SIDE) for each in own] for own in planes]).clip(0, 1)


def images_of(data):
    return sorted(file for file in data.rglob("*.png") if "mask" not in file.name)


def check_classifier(folder, files, pixels):
    portable, rows = Portable(folder), fedsim.load_model(folder, device="cpu").predict(files)
    outputs, about = portable(pixels), portable.about
    expected = [[row["probabilities"][name] for name in about["classes"]] for row in rows]
    assert np.ptp(expected, axis=0).max() > 0.01
    assert np.abs(outputs["probabilities"] - expected).max() < 1e-4
    assert [*outputs.get("unfamiliar", [None] * len(rows))] == [row["unfamiliar"] for row in rows]
    assert ("site_weights" in outputs) == bool(rows[0]["site_weights"])
    for weights, row in zip(outputs.get("site_weights", ()), rows, strict=False):
        named = dict(zip(about["sites"], weights, strict=True))
        assert named == pytest.approx(row["site_weights"], abs=1e-3)
    assert (portable(pixels[-1:])["probabilities"] == outputs["probabilities"][-1:]).all()
    return outputs, rows


def check_segmenter(folder, files):
    """The masks are drawn as the metadata says."""
    outputs = Portable(folder)(pictures(files))
    rows = fedsim.load_model(folder, device="cpu").predict(files, masks="masks")
    sizes = []
    for planes, row in zip(outputs["probabilities"], rows, strict=True):
        mask = np.argmax([resized(each, 48, 32, Image.BILINEAR) for each in planes], axis=0)
        sizes.append([(mask == n).sum() for n in range(1, len(planes))])
        assert sizes[-1] == pytest.approx([*row["structures"].values()], abs=1)
    return np.array(sizes)


@pytest.fixture(scope="module")
def routed(classifier, tmp_path_factory):
    folder = shutil.copytree(classifier.model, tmp_path_factory.mktemp("onnx") / "onnx-model")
    converting.add_to(folder, None, [], lambda _: None)
    return folder


@pytest.mark.slow
def test_a_graph_gives_all_that_predict_does(routed, classifier):
    Image.fromarray(np.uint8(np.indices((SIDE, SIDE, 3)).sum(0) % 2 * 255)).save("strange.png")
    files = [*images_of(classifier.data), Path("strange.png")]
    outputs, rows = check_classifier(routed, files, pictures(files))
    assert {*outputs["unfamiliar"]} == {True, False}
    assert {*outputs["site_weights"].argmax(1)} == {0, 1}

    about, probabilities = Portable(routed).about, outputs["probabilities"]
    suspect = probabilities[:, np.isin(about["classes"], about["screening"]["classes"])].sum(1)
    assert [*(suspect >= about["screening"]["threshold"])] == [row["positive"] for row in rows]

    prevalence, leaning = (about[key]["north"] for key in ("prevalence", "leanings"))
    weighted = probabilities[30] * [prevalence[c] / leaning[c] for c in about["classes"]]
    (row,) = fedsim.load_model(routed, site="north").predict(files[30])
    assert weighted / weighted.sum() == pytest.approx([*row["probabilities"].values()], abs=1e-4)


@pytest.mark.slow
def test_the_manuals_example_needs_no_fedsim(routed, classifier, tmp_path):
    shutil.copytree(routed, "onnx-model")
    Path("new-images").mkdir()
    Image.open(images_of(classifier.data)[30]).resize((53, 37)).save("new-images/039.png")
    (example,) = (
        each.text for each in blocks("docs/reference/onnx.md") if each.language == "python"
    )
    barred = "import sys; sys.modules.update(fedsim=None, sites=None, torch=None, onnx=None)\n"
    out, err = start_python("-c", barred + example).communicate()
    (row,) = fedsim.load_model(routed, device="cpu").predict("new-images")
    assert out, err
    assert json.loads(out) == pytest.approx(row["probabilities"], abs=1e-4)


@pytest.mark.slow
def test_the_folder_says_what_it_holds_and_names_no_path(routed, command, tiny_weights):
    content, card = (routed / "model.onnx").read_bytes(), (routed / CARD).read_text("utf-8")
    for path in (ROOT, tiny_weights, Path(torch.__file__).parent):
        assert str(path).encode() not in content
    assert "weights are in `model.onnx`" in card
    assert "not in this folder" not in card
    assert "exists already" in command(*ONNX, "--model", routed).err


@pytest.mark.slow
def test_masks_are_those_of_predict_with_its_gate(segmenter, command):
    export = Export.read(segmenter.model)
    export.tensors[GATE] = torch.tensor([0.5, 1.1])
    export.write(Path("gated"), "")
    result = command(*ONNX, "--model", "gated", "--check-on", images_of(segmenter.data)[1])
    assert "8 made-up images and 1 of yours" in result.out, result.err
    assert check_segmenter("gated", images_of(segmenter.data)).any(0).tolist() == [True, False]


@pytest.mark.slow
def test_one_site_of_local_is_exported_with_its_own_answers(simulate, federation, command):
    report = simulate(federation, QUICK, method="local")
    assert "Give --site" in command(*ONNX, "--to", "own").err
    assert "Did you mean 'east'" in command(*ONNX, "--to", "own", "--site", "eest").err
    assert command(*ONNX, "--to", "own", "--site", "east").code == 0
    files = images_of(federation)
    _, rows = check_classifier("own", files, pictures(files))
    assert {row["label"] for row in rows} == {"green", "blue"}
    own = Export.read(Path("own")).manifest
    assert own.results["n"] == report["stages"][-1]["sites"]["east"]["n"]
    assert {*own.sites, *own.data, *own.prevalence, *own.site_results} == {"east"}


@pytest.mark.slow
def test_volumes_are_prepared_as_the_steps_say(export_run, command):
    def write(folder):
        write_volumes(folder / "a", 2010)
        write_volumes(folder / "b", 2020)

    made = export_run(
        write, QUICK | VOLUME | {"volume.size": [8, 16, 4]}, method="fedavg", schedule="joint"
    )
    assert command(*ONNX, "--model", made.model).code == 0
    files, volumes = sorted(made.data.glob("a/*.nii.gz")), []
    for file in files:
        voxels = nibabel.as_closest_canonical(nibabel.load(file)).get_fdata()
        black, white = np.percentile(voxels, [0.5, 99.5])
        voxels = ((voxels - black) / (white - black)).clip(0, 1)
        for axis, (n, m) in enumerate(zip(voxels.shape, (8, 16, 4), strict=True)):

            def fitted(line, n=n, m=m):
                if m > n:
                    return np.interp((np.arange(m) + 0.5) * n / m - 0.5, range(n), line)
                return [line[i * n // m : -(-(i + 1) * n // m)].mean() for i in range(m)]

            voxels = np.apply_along_axis(fitted, axis, voxels)
        volumes.append(voxels.transpose(2, 1, 0)[None, :, ::-1, ::-1])
    check_classifier(made.model, files, np.array(volumes))
    steps = " ".join(Portable(made.model).about["steps"])
    assert "percentiles 0.5 and 99.5" in steps
    assert "[8, 16, 4] voxels" in steps


@pytest.mark.slow
def test_a_private_model_is_exported_before_and_after_finishing(export_run, command):
    made = export_run(write_federation, QUICK | PRIVATE)
    own = finish(Export.read(made.model), Place(made.data, "north", made.cache))
    own.export.write(Path("north"), finished_card(own.export.manifest, own.result))
    files = images_of(made.data)
    for folder, stays in ((made.model, False), ("north", True)):
        result = command(*ONNX, "--model", folder)
        assert result.code == 0, result.err
        check_classifier(folder, files, pictures(files))
        assert ("must stay" in result.out) == stays
        assert ("must stay" in Portable(folder).about["warning"]) == stays


@pytest.mark.slow
def test_findings_in_the_regions_of_a_cases_images_follow_the_steps(export_run):
    made = export_run(partial(write_pair, doubt=0.3), QUICK | BOTH, task="multilabel")
    portable, site = Portable(fedsim.export(model=made.model, format="onnx")), made.data / "north"
    assert "round(0.1 * its longest side" in " ".join(portable.about["steps"])
    assert "mean of their log odds" in portable.about["by_case"]
    files, crops = sorted(site.glob("images/v?n2.png")), []
    for file in files:
        left, top, right, bottom = Image.open(site / "drawn" / file.name).getbbox()
        crops.append(file.name)
        Image.open(file).crop((left - 1, max(top - 1, 0), right + 1, bottom + 1)).save(file.name)
    each = portable(pictures(crops))["probabilities"]
    (row,) = fedsim.predict(made.model, files, device="cpu")
    assert len(each) == 3
    assert expit(logit(each).mean(0)) == pytest.approx([*row["probabilities"].values()], abs=1e-4)


@pytest.mark.slow
def test_grades_are_named_in_their_order(export_run, capsys):
    grades = ["red", "mild", "green", "blue"]
    made = export_run(write_federation, QUICK | {"grades": grades}, task="ordinal")
    files = images_of(made.data)
    fedsim.export(model=made.model, format="onnx", check_on=str(files[0]))
    assert "and 1 of yours" in capsys.readouterr().err
    assert Portable(made.model).about["grades"] == grades
    check_classifier(made.model, files, pictures(files))


@pytest.fixture(scope="module")
def averaged(export_run):
    return export_run(write_federation, QUICK, method="fedavg", schedule="joint")


@pytest.mark.slow
def test_a_graph_that_answers_otherwise_is_not_written(averaged, command, monkeypatch):
    def tempered(method, logits, model, honest=single.SingleModel.tempered):
        return honest(method, logits, model) + 2e-4 * torch.compiler.is_exporting()

    monkeypatch.setattr(single.SingleModel, "tempered", tempered)
    result = command(*ONNX, "--workspace", averaged.workspace, "--to", "model")
    assert (result.code, Path("model").exists()) == (2, False)
    assert "would differ from fedsim's by 2.0e-04" in result.err


def test_a_step_that_depends_on_the_image_is_refused(averaged, command, monkeypatch):
    def tempered(method, logits, model, honest=single.SingleModel.tempered):
        return honest(method, logits if logits.sum() > 0 else -logits, model)

    monkeypatch.setattr(single.SingleModel, "tempered", tempered)
    result = command(*ONNX, "--workspace", averaged.workspace, "--to", "model")
    assert (result.code, Path("model").exists()) == (2, False)
    assert "'fedavg' on this backbone takes a step that cannot be written" in result.err
    assert len(result.err.splitlines()) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--format", "onx", "--to", "x"], "Did you mean 'onnx'"),
        (["--format", "onnx"], "Give --to"),
        (["--model", "x"], "Add --format onnx"),
        (["--format", "onnx", "--model", "x", "--to", "x"], "Leave out RUN, --to"),
        (["--to", "x", "--site", "north"], "Leave out --site"),
        (["--format", "onnx", "--to", "x", "--check-on", "nowhere"], "nowhere"),
    ],
)
def test_a_wrong_request_is_refused(averaged, command, words, message):
    result = command("export", "--workspace", averaged.workspace, *words)
    assert (result.code, Path("x").exists()) == (2, False)
    assert message in result.err


def test_the_function_names_its_own_arguments():
    with pytest.raises(InputError, match=r"`check_on` and `backbone` are .* Add format='onnx'"):
        fedsim.export(model="x")


def test_a_missing_extra_is_named(averaged, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert '".[onnx]"' in command(*ONNX, "--model", averaged.model).err


@pytest.mark.parametrize(
    ("part", "section", "change", "message"),
    [
        ("settings", "backbone", {"precision": "bfloat16"}, "computes in bfloat16"),
        ("preprocessing", "image", {"version": 1}, "does not record how"),
    ],
)
def test_a_model_that_cannot_be_repeated_is_refused(averaged, part, section, change, message):
    export = Export.read(averaged.model)
    getattr(export.manifest, part)[section].update(change)
    with pytest.raises(InputError, match=message):
        converting.convert(Export(export.manifest, export.tensors), None, [], print)
