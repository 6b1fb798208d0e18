"""Cropping to a mask or a box, from the table to the backbone's input and back."""

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

from fedsim.errors import InputError
from fedsim.methods.resolving import read_settings, resolve_settings
from sites.cases.reading import read_case
from sites.catalogue.spec import SiteSpec
from sites.catalogue.survey import survey_for
from sites.catalogue.values.boxes import parse_box
from sites.errors import DataError
from sites.features.preprocessing import Geometry, preprocess, preprocessing_fingerprint
from sites.gate import admit_site
from sites.imaging import read_scan
from tests.helpers import write_table
from tests.sites.cases.test_segments import BOTH, cut, scanned, seg
from tests.sites.studies.views import write_views

PICTURE = np.random.default_rng(0).integers(0, 256, (40, 60), np.uint8)


def cropping(by="mask", margin=0.0, **more):
    return resolve_settings({"region.by": by, "region.margin": margin, **more})


def read(folder, settings, row, structures=None):
    write_table(folder / "labels.csv", [{"file": "a.png", "label": "x"} | row])
    listing = survey_for(SiteSpec(name="s", path=folder, structures=structures or {}), settings)
    assert listing.problems == []
    return read_case(folder, listing.cases[0], settings.image)


@pytest.fixture
def drawn(tmp_path):
    def draw(values, ground=0, name="m.png"):
        mask = np.full(PICTURE.shape, ground, np.uint8)
        for value, (top, left) in values.items():
            mask[top : top + 8, left : left + 16] = value
        Image.fromarray(mask).save(tmp_path / name)
        return {"mask": name}

    Image.fromarray(PICTURE).save(tmp_path / "a.png")
    return draw


@pytest.mark.parametrize(
    ("margin", "kept"), [(0.0, np.s_[2:10, 24:40]), (0.25, np.s_[0:14, 20:44])]
)
@pytest.mark.parametrize("by", ["mask", "box"])
def test_the_model_sees_what_cutting_the_file_would_give(tmp_path, drawn, by, margin, kept):
    settings = cropping(by, margin)
    scan = read(tmp_path, settings, drawn({255: (2, 24)}) | {"box": "Y = 2:10, x=24:40"})
    Image.fromarray(PICTURE[kept]).save(tmp_path / "cut.png")
    expected = preprocess(read_scan(tmp_path / "cut.png"), settings)
    assert torch.equal(preprocess(scan, settings), expected)
    covered = np.zeros(PICTURE.shape)
    covered[kept] = 1
    assert np.allclose(Geometry.of(scan, settings).restore(torch.ones(3, 3)), covered)


@pytest.mark.parametrize("by", ["mask", "box"])
def test_a_volume_is_cropped_in_its_files_own_order_with_a_margin_in_millimetres(tmp_path, by):
    affine = np.array([[0, -1, 0, 9], [0, 0, 4, 3], [-2, 0, 0, 7], [0, 0, 0, 1.0]])
    voxels = np.random.default_rng(0).integers(0, 256, (20, 30, 10)).astype(np.float32)
    voxels[2:4, 5:7, 2:4], voxels[4:6, 5:7, 2:4] = 0, 255
    mask = np.zeros(voxels.shape, np.uint8)
    mask[3:7, 9:15, 5:7] = 1
    for name, values in {"a": voxels, "m": mask, "cut": voxels[1:9, 5:19, 4:8]}.items():
        nibabel.save(nibabel.Nifti1Image(values, affine), tmp_path / f"{name}.nii")
    settings = cropping(by, 0.5, **{"image.window": [128, 256]})
    row = {"file": "a.nii", "mask": "m.nii", "box": "x=3:7 y=9:15 z=5:7"}
    scan, expected = read(tmp_path, settings, row), read_scan(tmp_path / "cut.nii")
    assert torch.equal(preprocess(scan, settings), preprocess(expected, settings))
    restored = Geometry.of(scan, settings).restore(torch.ones(2, 2, 2)).numpy() > 0
    assert np.array_equal(scan.pixels[restored], expected.pixels.ravel())


def test_a_site_chooses_among_the_segments_of_a_dicom_seg(tmp_path):
    frames = {name: cut(inside) for name, inside in BOTH.items()}
    seg(scanned(tmp_path / "ct"), frames).save_as(tmp_path / "seg.dcm")
    row = {"file": "ct", "mask": "seg.dcm"}
    both = read(tmp_path, cropping(), row)
    assert both.region == ((2, 9), (3, 11), (1, 7))
    assert "several structures: 'liver', 'tumour'" in both.notes[-1]
    assert read(tmp_path, cropping(), row, {"lesion": "Tumour"}).region == ((3, 5), (4, 8), (2, 4))
    with pytest.raises(InputError, match="ambiguous"):
        read(tmp_path, cropping("box"), {"file": "ct", "box": "x=1:2 y=1:2 z=1:2"})


@pytest.mark.parametrize(
    ("values", "ground", "name", "structures"),
    [
        ({255: (10, 20)}, 0, "m.jpg", {}),
        ({1: (10, 20), 2: (25, 40)}, 0, "m.png", {"pancreas": 1}),
        ({1: (10, 20), 2: (25, 40)}, 0, "m.png", {"background": 2}),
        ({0: (10, 20)}, 255, "m.png", {"background": 255}),
    ],
)
def test_what_counts_in_a_mask(tmp_path, drawn, values, ground, name, structures):
    scan = read(tmp_path, cropping(), drawn(values, ground, name), structures)
    assert scan.region == ((10, 18), (20, 36))


def test_an_image_without_a_region_never_stands_whole(tmp_path, drawn):
    for by, row, message in (
        ("mask", drawn({}, name="empty.png"), "is empty.*could tell its label"),
        ("mask", {"mask": ""}, "has no mask.*could tell its label"),
        ("box", {"box": "n/a"}, "has no box.*could tell its label"),
        ("mask", drawn({0: (10, 20)}, 255), "background of the mask.*in doubt"),
        ("mask", {"mask": "gone.png"}, r"gone\.png"),
        ("box", {"box": "x=0:40 y=0:60"}, "all of which is x=0:60 y=0:40"),
        ("box", {"box": "x=0:4 y=0:6 z=0:1"}, "does not fit"),
    ):
        with pytest.raises(InputError, match=message):
            read(tmp_path, cropping(by), row)


@pytest.mark.parametrize(
    "text", ["10 20 30 40", "x=1:5", "x=1:5 x=1:5", "x=5:5 y=1:2", "x=1.5:4 y=1:2", "x=1:4 y=1:2.5"]
)
def test_a_box_that_could_mean_anything_else_is_refused(text):
    with pytest.raises(ValueError, match=r"is no box|is empty"):
        parse_box(text)


def test_the_gate_stops_for_an_empty_mask_unless_bad_files_are_left_out(tmp_path):
    rows, spec = write_views(tmp_path, 6), SiteSpec(name="s", path=tmp_path)
    Image.new("L", (40, 24)).save(tmp_path / rows[0]["mask"])
    with pytest.raises(DataError, match=r"(?s)is empty.*skip_bad_files"):
        admit_site(spec, cropping())
    cropped = admit_site(spec, cropping(skip_bad_files=True)).manifest
    assert cropped.regions.keys() == {row["file"] for row in rows[1:]}


def test_cropping_moves_no_image_to_another_split(tmp_path):
    rows = [row | {"patient_id": "", "case_id": ""} for row in write_views(tmp_path)]
    write_table(tmp_path / "labels.csv", rows)
    spec = SiteSpec(name="s", path=tmp_path)
    whole, cropped = (admit_site(spec, s).manifest for s in (resolve_settings({}), cropping()))
    assert [case.split for case in whole.cases] == [case.split for case in cropped.cases]
    assert whole.fingerprint() != cropped.fingerprint()


def test_features_go_by_the_margin_and_stored_runs_keep_theirs():
    stored = read_settings({"method": "routed"})
    assert preprocessing_fingerprint(stored)[:16] == "4a985d8c4f83a401"
    assert len({preprocessing_fingerprint(cropping(margin=m)) for m in (0.0, 0.5)}) == 2


@pytest.mark.parametrize(
    "given",
    [
        {"task": "segmentation", "region.by": "mask"},
        {"task": "segmentation", "by_case": True},
        {"region.margin": 0.5},
    ],
)
def test_settings_without_effect_are_refused(given):
    with pytest.raises(InputError, match="would do nothing"):
        resolve_settings(given)
