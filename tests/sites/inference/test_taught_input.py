"""A model gets the input that it was taught on: the window, the modality and the series."""

import json
import shutil

import nibabel
import numpy as np
import pytest

import fedsim
from fedsim.errors import InputError
from fedsim.fingerprints import fingerprint
from tests.helpers import write_table
from tests.server.runs.test_volumes import VOLUME
from tests.sites.imaging import builders

HOUNSFIELD = {"cyst": 0, "solid": 120}


def voxels(label, seed=0):
    """Air, bone and a mass in soft tissue."""
    values = np.random.default_rng(seed).normal(50, 8, (12, 12, 6))
    values[3:9, 3:9] += HOUNSFIELD[label] - 50
    values[0], values[-1] = -1000, 900
    return values.astype(np.int16)


def write_series(folder, values, number=3, description="venous", study="1.2.9", modality="CT"):
    datasets = builders.slices(
        values,
        StudyInstanceUID=study,
        SeriesInstanceUID=f"{study}.{number}",
        SeriesNumber=number,
        SeriesDescription=description,
    )
    for dataset in datasets:
        dataset.Modality = modality
    return builders.save_all(datasets, folder / description)


def write_study(folder, label, seed=0):
    """Without contrast every mass looks like a cyst."""
    write_series(folder, voxels("cyst", seed + 100), 2, "native", study=f"1.2.{seed + 1}")
    write_series(folder, voxels(label, seed), study=f"1.2.{seed + 1}")
    return folder


def write_nifti(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(values, np.diag([*builders.SPACING, 1])).to_filename(path)
    return path


def write_studies(site, seeds):
    for seed in seeds:
        label = [*HOUNSFIELD][seed % 2]
        write_study(site / label / f"p{seed}", label, seed)


@pytest.fixture(scope="module")
def from_dicom(export_run):
    def write(folder):
        write_studies(folder / "a", range(24))
        (folder / "federation.toml").write_text('sites.a.series = "venous"')

    return export_run(write, VOLUME)


@pytest.fixture(scope="module")
def from_nifti(export_run):
    def write(folder):
        rows = [{"file": f"{i}.nii", "label": [*HOUNSFIELD][i % 2]} for i in range(24)]
        for seed, row in enumerate(rows):
            write_nifti(folder / "a" / row["file"], voxels(row["label"], seed))
        write_table(folder / "a/labels.csv", rows)

    return export_run(write, VOLUME)


@pytest.fixture
def both(tmp_path):
    values = voxels("cyst", 50)
    return {
        "from_dicom": write_series(tmp_path / "study", values),
        "from_nifti": write_nifti(tmp_path / "same.nii", values),
    }


def as_format_1(model, copy):
    record = json.loads((shutil.copytree(model, copy) / "manifest.json").read_text())
    for key in ("checksum", "files", "data"):
        del record[key]
    for key in ("modality", "version"):
        del record["preprocessing"]["image"][key]
    record["format"] = 1
    (copy / "manifest.json").write_text(json.dumps(record | {"checksum": fingerprint(record)}))
    return copy


@pytest.mark.parametrize("taught", ["from_dicom", "from_nifti"])
def test_the_same_voxels_get_one_answer_in_either_format(request, both, taught):
    dicom, nifti = fedsim.load_model(request.getfixturevalue(taught).model).predict(both.values())
    assert dicom["probabilities"] == nifti["probabilities"]
    assert (dicom["label"], dicom["unfamiliar"]) == ("cyst", False)
    assert (dicom["series"], nifti["series"]) == ("3 venous", None)


@pytest.mark.parametrize("taught", ["from_dicom", "from_nifti"])
def test_format_1_answers_its_own_format_and_asks_about_the_other(request, both, tmp_path, taught):
    new = request.getfixturevalue(taught).model
    old, own = as_format_1(new, tmp_path / "old"), both.pop(taught)
    (right,) = fedsim.load_model(new).predict(own)
    kept, other = fedsim.load_model(old).predict([own, *both.values()])
    assert kept["probabilities"] == right["probabilities"]
    assert (other["label"], "Give --ct-window" in other["error"]) == (None, True)
    (told,) = fedsim.load_model(old, ct_window=taught == "from_dicom").predict(both.values())
    assert told["probabilities"] == right["probabilities"]
    with pytest.raises(InputError, match="records how it scaled"):
        fedsim.load_model(new, ct_window=True)


def test_format_1_without_statistics_refuses_what_gets_two_answers(export_run, both, tmp_path):
    def write(folder):
        for seed in range(12):
            label = [*HOUNSFIELD][seed % 2]
            write_series(
                folder / f"a/{label}/p{seed}", voxels(label, seed), study=f"1.2.{seed + 1}"
            )

    old = as_format_1(export_run(write, VOLUME, method="simplecil").model, tmp_path / "old")
    write_nifti(tmp_path / "mr.nii", voxels("cyst") + 1000)
    ct, mr = fedsim.load_model(old).predict([both["from_nifti"], "mr.nii"])
    assert ("Give --ct-window" in ct["error"], mr["error"]) == (True, None)
    told = fedsim.load_model(old, ct_window=True).predict(both.values())
    assert [row["label"] for row in told] == ["cyst", "cyst"]


def test_a_study_is_answered_for_the_series_that_was_learnt(command, from_dicom, tmp_path):
    write_study(tmp_path / "study", "solid", 50)
    result = command("predict", from_dicom.model, "study")
    assert (result.code, "3 venous" in result.out, "native" in result.out) == (0, True, False)
    assert "Passed over other series in study: '2 native'" in result.err
    model = fedsim.load_model(from_dicom.model)
    assert [row["label"] for row in model.predict("study")] == ["solid"]
    (alone,) = model.predict("study/native")
    assert (alone["label"], "holds no series 'venous'" in alone["error"]) == (None, True)
    (asked,) = model.predict("study", series="2")
    assert (asked["series"], asked["label"]) == ("2 native", "cyst")


def test_without_a_rule_several_series_are_refused(command, from_nifti, tmp_path):
    write_study(tmp_path / "all/1", "solid", 50)
    write_series(tmp_path / "all/2", voxels("solid"))
    result = command("predict", from_nifti.model, "all", "--json")
    assert [row["label"] for row in json.loads(result.out)] == [None, None, "solid"]
    assert (result.code, result.err.count("'2 native', '3 venous'")) == (2, 1)
    assert command("predict", from_nifti.model, "all", "--series", "VENOUS").code == 0


def test_another_modality_is_refused_or_named(from_dicom, from_nifti, tmp_path):
    write_series(tmp_path / "mr", voxels("cyst"), modality="MR")
    (row,) = fedsim.load_model(from_dicom.model).predict("mr")
    assert (row["label"], "is MR, and this model learnt from CT" in row["error"]) == (None, True)
    (row,) = fedsim.load_model(from_nifti.model).predict("mr")
    assert row["notes"] == ["It is MR. The model does not record what its images were."]


def test_what_the_reader_notices_stops_the_answer(from_dicom, tmp_path):
    write_nifti(tmp_path / "blank.nii", np.zeros((12, 12, 6), np.int16))
    nibabel.Nifti1Image(voxels("cyst"), None).to_filename(tmp_path / "unturned.nii")
    rows = fedsim.load_model(from_dicom.model).predict(["blank.nii", "unturned.nii"])
    assert [(row["label"], row["file"] in row["error"]) for row in rows] == [(None, True)] * 2


def test_evaluate_reads_the_series_and_the_window_that_were_learnt(command, from_dicom, tmp_path):
    write_studies(tmp_path / "own/dicom", range(50, 54))
    for seed in range(54, 58):
        label = [*HOUNSFIELD][seed % 2]
        write_nifti(tmp_path / f"own/nifti/{label}/{seed}.nii", voxels(label, seed))
    result = json.loads(command("evaluate", from_dicom.model, "own", "--json").out)
    assert (result["pooled"]["n"], result["pooled"]["accuracy"]) == (8, 1)
    assert result["series"] == {"3 venous": 4}
    write_series(tmp_path / "own/dicom/cyst/mr", voxels("cyst", 60), modality="MR")
    refused = command("evaluate", from_dicom.model, "own")
    assert (refused.code, "is MR, and this model learnt from CT" in refused.err) == (2, True)


def test_a_series_number_becomes_its_description(export_run, tmp_path):
    def write(folder):
        write_studies(folder / "a", range(12))
        (folder / "federation.toml").write_text('sites.a.series = "3"')

    model = fedsim.load_model(export_run(write, VOLUME, method="simplecil").model)
    write_series(tmp_path / "study", voxels("cyst"), 3, "native")
    write_series(tmp_path / "study", voxels("solid"), 4, "venous")
    assert [(row["series"], row["label"]) for row in model.predict("study")] == [
        ("4 venous", "solid")
    ]


def test_values_that_are_no_hounsfield_units_get_no_ct_window(from_dicom, tmp_path):
    values = voxels("cyst")
    write_nifti(tmp_path / "shifted.nii", values + 1024)
    write_nifti(tmp_path / "standard.nii", ((values - values.mean()) / values.std()).astype("f4"))
    for row in fedsim.load_model(from_dicom.model).predict(["shifted.nii", "standard.nii"]):
        assert "no Hounsfield units" in row["error"]


def test_a_model_of_the_files_own_windows_refuses_a_file_without_one(export_run, tmp_path):
    def write(folder):
        for seed in range(12):
            label = [*HOUNSFIELD][seed % 2]
            tags = {
                "Modality": "CT",
                "PatientID": f"P{seed + 1}",
                "WindowCenter": 0,
                "WindowWidth": 600,
            }
            (folder / "a" / label).mkdir(parents=True, exist_ok=True)
            dataset = builders.image(voxels(label, seed)[..., 0], **tags)
            dataset.SeriesInstanceUID = f"1.2.{seed + 1}"
            builders.save(dataset, folder / "a" / label / f"{seed}.dcm")

    model = export_run(write, {"image.use_file_window": True}, method="simplecil").model
    write_nifti(tmp_path / "flat.nii", voxels("cyst")[..., :1])
    assert "Give it as DICOM" in fedsim.load_model(model).predict("flat.nii")[0]["error"]


@pytest.mark.parametrize("listed_by", ["file", "study_uid", None])
def test_monitor_counts_each_study_once_with_or_without_its_label(
    command, from_dicom, tmp_path, listed_by
):
    rows = []
    for seed in range(200, 214):
        label = [*HOUNSFIELD][seed % 2]
        given = label if seed < 210 else "n/a"
        folder = f"s{seed}" if listed_by else f"{given.replace('n/a', 'unlabelled')}/s{seed}"
        write_study(tmp_path / "new" / folder, label, seed)
        name = folder if listed_by == "file" else f"1.2.{seed + 1}"
        rows.append({listed_by: name, "label": given, "date": "2024-05-02"})
    if listed_by:
        write_table(tmp_path / "new/labels.csv", rows)
    result = command("monitor", from_dicom.model, "new", "--json")
    assert (result.code, "left out" in result.err) == (0, False), result.err
    (period,) = json.loads(result.out)["periods"]
    assert (period["first"], period["images"]) == (listed_by and "2024-05", 14)
    assert period["performance"] is not None
