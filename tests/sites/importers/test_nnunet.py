"""nnU-Net's and the Decathlon's folders. Every file here is invented."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest

from fedsim.errors import InputError
from sites.catalogue.federation import read_federation
from tests.sites.importers.layouts import touch

V2 = {"channel_names": {"0": "T2"}, "labels": {"background": 0, "gland": 1}}


def dataset(folder, description, files=("imagesTr/a_0000.nii.gz", "labelsTr/a.nii.gz")):
    touch(folder, files)
    (folder / "dataset.json").write_text(json.dumps(description))
    return folder


def pairs(rows):
    return [(Path(r["file"]).name, Path(r["mask"]).name, r.get("published_split")) for r in rows]


def test_each_data_set_is_a_site_with_its_own_values(source, imported):
    images = ["imagesTr/p_0001_0000.mha", "imagesTs/q_0000.mha", "imagesTs/bare_0000.mha"]
    masks = ["labelsTr/p_0001.mha", "labelsTs/q.mha", "labelsTr/lost.mha"]
    south = V2 | {"labels": {"background": 0, "lesion": 1, "gland": 2}}
    dataset(source / "raw/Dataset001_North", V2)
    dataset(source / "raw/Dataset002_South", south, images + masks)
    dataset(source / "preprocessed/Dataset001_North", V2, ["gt_segmentations/a.nii.gz"])
    result = imported("nnU-Net")
    assert result.sizes == [("South", 2), ("North", 1)]
    wanted = [("p_0001_0000.mha", "p_0001.mha", "train"), ("q_0000.mha", "q.mha", "test")]
    assert pairs(result.rows["South"]) == wanted
    assert [spec.structures["gland"] for spec in result.specs.values()] == [[2], [1]]
    assert "Left out 1 row without a mask" in result.out
    assert "Images not found: 1 (lost)" in result.out


def test_nnunets_own_copies_of_a_list_of_files_are_no_sites(source, imported):
    touch(source, ["scans/1.nii", "scans/2.nii"])
    listed = {"a": {"images": [str(source / "scans/1.nii")], "label": str(source / "scans/2.nii")}}
    for folder in ("preprocessed/Dataset001_North", "results/Dataset001_North/trainer"):
        dataset(source / folder, V2 | {"dataset": listed}, ["dataset_fingerprint.json"])
    dataset(source / "raw/Dataset001_North", V2 | {"dataset": listed}, ["notes.txt"])
    result = imported("nnunet")
    assert result.sizes == [("North", 1)]
    assert "listed already" not in result.out


def test_validation_cases_count_and_a_cases_number_is_no_channel(source, imported):
    masked = [
        f"{kind}{part}/amos_000{number}.nii.gz"
        for kind in ("images", "labels")
        for part, number in (("Tr", 1), ("Va", 8))
    ]
    dataset(source, V2, [*masked, "imagesTs/amos_0002.nii.gz", "imagesTs/amos_0003.nii.gz"])
    result = imported("nnunet")
    assert [row["published_split"] for row in result.everything] == ["train", "validation"]
    assert "Left out 2 rows without a mask" in result.out
    assert "Images not found: 0" in result.out


def test_one_of_several_channels_must_be_chosen(source, imported):
    files = ["imagesTr/a_0000.nii.gz", "imagesTr/a_0001.nii.gz", "labelsTr/a.nii.gz"]
    dataset(source, V2 | {"channel_names": {"0": "PET", "1": "CT"}}, files)
    for variant in (None, "T2"):
        with pytest.raises(InputError, match=r"0 \(PET\), 1 \(CT\).*--variant"):
            imported("nnunet", variant=variant)
    result = imported("nnunet", variant="ct")
    assert pairs(result.everything) == [("a_0001.nii.gz", "a.nii.gz", "train")]
    assert read_federation(result.dest).settings == {"task": "segmentation", "image.modality": "CT"}


def test_files_may_be_listed_and_regions_may_hold_each_other(source, imported):
    listed = {"a": {"images": ["scans/1.nii"], "label": "scans/2.nii"}}
    labels = {"background": 0, "whole tumour": [1, 2, 3], "core": [2, 3], "enhancing": 3}
    dataset(source, V2 | {"labels": labels, "dataset": listed}, ["scans/1.nii", "scans/2.nii"])
    result = imported("nnunet")
    assert pairs(result.everything) == [("1.nii", "2.nii", None)]
    (spec,) = result.specs.values()
    values = {"enhancing": [3], "rest of core": [2], "rest of whole tumour": [1]}
    assert spec.structures == {"background": [0]} | values


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (V2 | {"channel_names": {"0": "CT"}}, "mix CT with other images"),
        (V2 | {"labels": {"background": 0, "gland": 1, "ignore": 2}}, "needs whole masks"),
        (V2 | {"labels": {"gland": "yes"}}, "'gland' no number"),
        ({"labels": V2["labels"]}, r"dataset\.json: .*channel_names"),
    ],
)
def test_what_would_be_read_wrongly_is_refused(source, imported, other, message):
    dataset(source / "Dataset001_North", V2)
    dataset(source / "Dataset002_South", other)
    with pytest.raises(InputError, match=message):
        imported("nnunet")


def test_a_decathlon_task_is_dealt_and_passes_the_check(source, imported, command, tmp_path):
    labels = {"0": "background", "1": "PZ", "2": "TZ"}
    description = {"modality": {"0": "T2", "1": "ADC"}, "labels": labels}
    task = dataset(
        source / "Task05_Prostate", description, ["imagesTr/._x.nii", "labelsTr/._x.nii"]
    )
    rng, mask = np.random.default_rng(0), np.zeros((12, 12, 6), np.uint8)
    mask[2:5, 2:9, 1:5], mask[6:9, 2:9, 1:5] = 1, 2
    for index in range(24):
        channels = np.stack([np.zeros(mask.shape), rng.normal(size=mask.shape)], -1)  # One blank.
        for kind, voxels in (("images", channels), ("labels", mask)):
            image = nibabel.Nifti1Image(voxels, np.diag([1, 1, 2, 1]))
            image.to_filename(task / f"{kind}Tr" / f"prostate_{index:02d}.nii.gz")
    result = imported("decathlon", task, variant="ADC")
    assert result.sizes == [("Prostate", 24)]
    dealt = imported("site", result.dest / "Prostate", "dealt", deal=2)
    checked = command("check", dealt.dest)
    assert checked.code == 0, checked.err
    assert "pz" in checked.out
    assert "tz" in checked.out
