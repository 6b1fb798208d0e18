"""Regions and cases that a program gives get the answers of a table beside the images."""

from functools import partial
from tempfile import gettempdir
from types import SimpleNamespace

import nibabel
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fedsim
from fedsim.errors import InputError
from tests.sites.studies.views import BOTH, write_pair


@pytest.fixture(scope="module", params=["mask", "box"])
def own(request, export_run):
    settings = BOTH | {"region.by": request.param}
    made = export_run(partial(write_pair, doubt=0.3), settings, method="simplecil")
    parts = []
    for site in ("north", "east"):
        rows = pd.read_csv(made.data / site / "labels.csv")[:6].assign(site=site)
        parts.append(rows.assign(**{c: f"{made.data / site}/" + rows[c] for c in ("file", "mask")}))
    table, model = pd.concat(parts, ignore_index=True), fedsim.load_model(made.model)
    beside = model.predict(table["file"])
    return SimpleNamespace(model=model, table=table, kind=request.param, beside=beside)


def answers(rows):
    assert [row["error"] for row in rows] == [None] * len(rows)
    return np.array([[*row["probabilities"].values()] for row in rows])


def pixels(files):
    return [np.array(Image.open(file)) for file in files]


def test_a_table_keeps_two_sites_cases_apart(own):
    rows = own.model.predict(own.table)
    assert [len(row["files"]) for row in rows] == [1, 2, 3] * 2
    assert answers(rows) == pytest.approx(answers(own.beside), abs=1e-6)
    with pytest.raises(InputError, match="'c0' has several patients"):
        own.model.predict(own.table.drop(columns="site"))


def test_the_given_region_counts_and_not_the_one_beside_the_image(own):
    moved = own.table.assign(**{own.kind: own.table[own.kind].to_numpy()[::-1]})
    assert np.abs(answers(own.model.predict(moved)) - answers(own.beside)).max() > 0.01
    rows = own.model.predict(own.table.assign(**{own.kind: own.table[own.kind].shift()}))
    assert f"has no {own.kind} to be cropped to" in rows[0]["error"]


def test_arrays_take_regions_and_case_ids(own):
    table = own.table[:6]
    regions = table["box"] if own.kind == "box" else [each > 0 for each in pixels(table["mask"])]
    rows = own.model.predict(pixels(table["file"]), regions=regions, case_ids=[0, 1, 1, 2, 2, 2])
    assert answers(rows) == pytest.approx(answers(own.beside[:3]), abs=1e-6)
    assert (rows[1]["case_id"], rows[1]["files"]) == ("1", ["image 1", "image 2"])
    assert gettempdir() not in str(rows)


def test_what_is_missing_or_of_the_other_kind_is_refused(own):
    (image,), region = pixels(own.table["file"][:1]), own.table[own.kind][0]
    wrong = image[..., 0] / 255
    for options, message in [
        ({"case_ids": 1}, f"within a {own.kind}. Give regions"),
        ({"regions": region}, "Give case_ids"),
        ({"regions": [region] * 2, "case_ids": 1}, "1 images and 2 regions"),
        ({"regions": wrong, "case_ids": 1}, "whole numbers|crops to a box"),
        ({"regions": [(1, 2, 3, 4)], "case_ids": 1}, "crops to a mask|is no box"),
    ]:
        with pytest.raises(InputError, match=message):
            own.model.predict(image, **options)
    with pytest.raises(InputError, match=f"needs one column '{own.kind}'"):
        own.model.predict(own.table.drop(columns=own.kind))


@pytest.mark.slow
def test_a_volumes_region_lies_on_the_array_that_was_given(export_run):
    def write(folder):
        (site := folder / "north").mkdir(parents=True)
        rng, rows = np.random.default_rng(0), []
        for number in range(16):
            mask = np.zeros((20, 18, 12), np.uint8)
            mask[number // 2 : number // 2 + 10, 2:11, 1:8] = 1
            for name, values in ((number, rng.normal(100, 30, mask.shape)), (f"m{number}", mask)):
                nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), site / f"{name}.nii")
            rows.append({"file": f"{number}.nii", "mask": f"m{number}.nii", "label": number % 2})
        pd.DataFrame(rows).to_csv(site / "labels.csv", index=False)

    settings = {"volume.size": [16, 16, 8], "volume.patch": [4, 4, 4], "region.by": "mask"}
    made = export_run(write, settings, method="simplecil")
    model, place = fedsim.load_model(made.model), {"spacing": (1, 1, 1), "axes": "SPL"}
    files = [made.data / "north" / name for name in ("0.nii", "m0.nii", "m15.nii")]
    voxels, mask, other = (nibabel.load(file).get_fdata()[::-1, ::-1].T for file in files)
    expected = answers(model.predict(files[0]))
    ours, moved = answers(model.predict([voxels] * 2, regions=[mask, other], **place))
    assert ours == pytest.approx(expected[0], abs=1e-5)
    assert moved != pytest.approx(expected[0], abs=1e-4)
