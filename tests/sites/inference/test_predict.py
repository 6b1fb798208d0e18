import csv
import json
import os
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

import fedsim
from fedsim.backbone.clip import Clip
from fedsim.errors import InputError
from fedsim.settings.sections import Settings, ZeroShotSettings
from sites.catalogue.case import Case
from sites.features.preprocessing import preprocess
from sites.imaging import Scan, read_scan
from sites.inference.inputs import read_upload
from sites.inference.predict.outputs import OutputFolder
from sites.inference.predict.pictures import attention_picture, mask_picture
from sites.inference.predict.rows import Prompts
from sites.inference.trained import TrainedModel
from tests.server.runs.test_volumes import VOLUME, write_volumes
from tests.sites.imaging import builders


@pytest.fixture
def red(classifier):
    return classifier.data / "north/images/000.png"


def test_every_format_of_one_picture_gets_one_answer(command, classifier, red, tmp_path):
    picture, folder = Image.open(red), tmp_path / "new"
    builders.save(builders.image(np.array(picture), "RGB"), folder / "deep" / "IM1")
    for suffix in ("png", "tif", "bmp"):
        picture.save(folder / f"a.{suffix}")
    picture.save(folder / "a_mask.png")
    (folder / "notes.txt").write_text("no image")
    result = command("predict", classifier.model, "new", "--json")
    rows = json.loads(result.out)
    assert (result.code, len(rows)) == (0, 4)
    assert all(row | {"file": ""} == rows[0] | {"file": ""} for row in rows)
    assert (rows[0]["label"], rows[0]["unfamiliar"]) == ("red", False)
    assert sum(rows[0]["probabilities"].values()) == pytest.approx(1)
    assert rows[0]["site_weights"]["north"] > 0.9
    assert "notes.txt" in result.err
    assert "a_mask.png" in result.err


def test_a_bad_file_is_reported_and_the_rest_go_on(command, classifier, red, tmp_path):
    (tmp_path / "torn.png").write_bytes(red.read_bytes()[:60])
    (tmp_path / "empty").mkdir()
    nibabel.Nifti1Image(builders.PHANTOM, np.eye(4)).to_filename(tmp_path / "head.nii")
    bad = ["torn.png", "absent.png", "empty", "head.nii"]
    result = command("predict", classifier.model, *bad, red, "--json")
    assert [row["label"] for row in json.loads(result.out)] == [None] * 4 + ["red"]
    assert result.code == 2
    assert all(name in result.err for name in bad)
    assert "this model reads 2D images" in result.err
    assert red.name in command("predict", classifier.model, "torn.png", red).out


def test_a_locked_folder_is_reported_and_the_rest_go_on(classifier, red, tmp_path, monkeypatch):
    for folder in ("locked", "open"):
        (tmp_path / "new" / folder).mkdir(parents=True)
        shutil.copy(red, tmp_path / "new" / folder)

    def guarded(list_folder):
        def listing(path):
            if Path(path).name == "locked":
                raise PermissionError(13, "Permission denied", str(path))
            return list_folder(path)

        return listing

    model = fedsim.load_model(classifier.model)
    with monkeypatch.context() as patch:  # Permissions do not stop root.
        for name in ("listdir", "scandir"):
            patch.setattr(os, name, guarded(getattr(os, name)))
        locked, fine = model.predict("new")
        (alone,) = model.predict("new/locked")
    assert ("permissions" in locked["error"], fine["label"]) == (True, "red")
    assert "permissions" in alone["error"]


def test_csv_has_a_column_for_each_class_and_no_formula(command, classifier, red, tmp_path):
    shutil.copy(red, tmp_path / "=1+1.png")
    result = command("predict", classifier.model, "absent.png", "=1+1.png", "--csv")
    missing, row = csv.DictReader(result.out.splitlines())
    (expected,) = fedsim.load_model(classifier.model).predict(red)
    assert (row["file"], row["label"], missing["label"]) == ("'=1+1.png", "red", "")
    assert float(row["probability_ash"]) == expected["probabilities"]["ash"]
    assert float(row["weight_east"]) == expected["site_weights"]["east"]


def test_an_image_like_no_sites_is_flagged(command, classifier, red, tmp_path):
    stripes = np.indices((16, 16, 3)).sum(0) % 2 * 255
    Image.fromarray(stripes.astype(np.uint8)).save(tmp_path / "stripes.png")
    lines = command("predict", classifier.model, "stripes.png", red).out.splitlines()
    assert [line.split()[-1] for line in lines if ".png" in line] == ["yes", "no"]
    assert lines[-1].startswith("Unfamiliar: 1 of 2.")


def test_overlays_of_equal_names_do_not_collide(command, classifier, red, tmp_path):
    for folder, size in (("a", (40, 30)), ("b", (20, 50))):
        (tmp_path / folder).mkdir()
        Image.open(red).resize(size).save(tmp_path / folder / "x.png")
    result = command("predict", classifier.model, "a", "b", "--attention", "maps", "--json")
    sizes = [Image.open(row["attention"]).size for row in json.loads(result.out)]
    assert sizes == [(40, 30), (20, 50)]
    assert "draws no masks" in command("predict", classifier.model, "a", "--masks", "out").err


def test_overlays_mark_the_right_place():
    scan = Scan(pixels=np.zeros((1, 20, 30, 1), np.float32), display_range=(0, 255))
    marked = np.zeros((20, 30), np.uint8)
    marked[2:6, 20:27] = 1
    for picture in (
        attention_picture(scan, Settings(), marked.astype(np.float32)),
        mask_picture(scan, Settings(), marked),
    ):
        assert np.array_equal(np.array(picture).any(-1), marked)


def test_an_upload_is_read_under_its_own_name(classifier, red):
    model = TrainedModel.open(classifier.model, None, "cpu")
    answer = model.answer(read_upload(model, "scan", red.read_bytes())[0], attention=True)
    assert (answer.label, answer.attention.shape, answer.attention.max()) == ("red", (16, 16), 1)
    with pytest.raises(InputError, match=r"^torn\.png is damaged"):
        read_upload(model, "torn.png", b"nothing")


def test_a_series_and_its_nifti_copy_get_one_answer(export_run, tmp_path):
    made = export_run(lambda folder: write_volumes(folder / "a", 2010), VOLUME)
    voxels = read_scan(made.data / "a/1.nii.gz").pixels.astype(np.uint16)
    datasets = builders.slices(voxels, "sagittal")
    for dataset in datasets:
        dataset.Modality = "MR"
    builders.save_all(datasets, tmp_path / "study" / "t2")
    model = fedsim.load_model(made.model)
    rows = model.predict([made.data / "a/1.nii.gz", tmp_path / "study"], attention="maps")
    assert [row["label"] for row in rows] == ["large", "large"]
    assert rows[0]["probabilities"] == rows[1]["probabilities"]
    assert Image.open(rows[1]["attention"]).width > 320


def test_a_volumes_mask_lies_on_its_image(tmp_path):
    affine = np.array([[0, 0, -3, 10], [2, 0, 0, -20], [0, -1, 0, 30], [0, 0, 0, 1.0]])
    nibabel.Nifti1Image(builders.PHANTOM, affine).to_filename(tmp_path / "head.nii")
    datasets = builders.slices(plane="coronal")
    builders.save_all(datasets, tmp_path / "series")

    def written(name):
        scan, case = read_scan(name), Case(name, "")
        folder = OutputFolder(tmp_path / "masks", [case])
        return nibabel.load(folder.write_mask(case, scan, scan.pixels.astype(np.uint8)))

    mask = written("head.nii")
    assert np.array_equal(mask.dataobj, builders.PHANTOM)
    assert np.array_equal(mask.affine, affine)

    # Row 1, column 2 of a coronal slice: 2 mm to the left of its corner, and 3 mm down.
    mask, one = written("series"), datasets[3]
    left, back, up = np.add(one.ImagePositionPatient, [2, 0, -3])
    index = np.linalg.solve(mask.affine, [-left, -back, up, 1]).round().astype(int)[:3]
    assert mask.dataobj[tuple(index)] == one.pixel_array[1, 2]


def test_zero_shot_answers_as_clip_itself_would(command, classifier, tiny_clip):
    texts, clip = ["red", "blue"], Clip(ZeroShotSettings(model=str(tiny_clip)), torch.device("cpu"))
    files = [
        classifier.data / f"{s}/images/{i:03}.png" for s in ("north", "east") for i in range(20)
    ]
    flags = [word for text in texts for word in ("--prompt", text)]
    rows = json.loads(command("zero-shot", classifier.model, *files, *flags, "--json").out)
    settings = Settings.model_validate({"image": {"size": clip.size}})
    images = clip.embed_images(torch.stack([preprocess(read_scan(f), settings) for f in files]))
    expected = (clip.logit_scale * images @ clip.embed_texts(texts).T).softmax(1)[:, 0].numpy()
    errors = np.abs([row["probabilities"]["red"] for row in rows] - expected)
    assert errors.mean() < abs(expected[:20].mean() - expected[20:].mean()) / 5


def test_zero_shot_needs_a_map_and_two_prompts(classifier, segmenter):
    with pytest.raises(InputError, match="no map into CLIP"):
        Prompts(TrainedModel.open(segmenter.model, None, "cpu"), ["a", "b"])
    with pytest.raises(InputError, match="two or more different"):
        Prompts(TrainedModel.open(classifier.model, None, "cpu"), ["a", " a"])


def test_a_mask_with_other_content_is_never_replaced(segmenter, tmp_path):
    for patient in "12":
        (tmp_path / patient).mkdir()
        shutil.copy(segmenter.data / "east/1.png", tmp_path / patient / "scan.png")
    Image.open("2/scan.png").resize((20, 20)).save("2/scan.png")
    model = fedsim.load_model(segmenter.model)
    (first,) = model.predict("1", masks="masks")
    before = (tmp_path / first["mask"]).read_bytes()
    assert model.predict("1", masks="masks") == [first]
    assert "exists already" in model.predict("2", masks="masks")[0]["error"]
    assert (tmp_path / first["mask"]).read_bytes() == before


def test_a_mask_that_cannot_be_written_stops_no_other(segmenter, tmp_path):
    (tmp_path / "masks/1.png.mask.png").mkdir(parents=True)
    files = [segmenter.data / "east" / name for name in ("1.png", "2.png")]
    blocked, fine = fedsim.load_model(segmenter.model).predict(files, masks="masks")
    assert ("Cannot write" in blocked["error"], fine["error"]) == (True, None)


def test_python_expands_the_home_folder_and_says_what_it_passed_over(
    segmenter, tmp_path, monkeypatch, caplog
):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    (tmp_path / "home/new").mkdir(parents=True)
    for name in ("1.png", "1_mask.png"):
        shutil.copy(segmenter.data / "east" / name, tmp_path / "home/new")
    (row,) = fedsim.load_model(segmenter.model).predict("~/new", masks="~/masks")
    assert row["mask"] == str(tmp_path / "home/masks/1.png.mask.png")
    assert "1_mask.png" in caplog.text
