"""Whole runs on 3D data."""

import nibabel
import numpy as np
import pytest

from fedsim.errors import InputError
from tests.helpers import write_table

VOLUME = {"volume.size": [8, 8, 4], "volume.patch": [4, 4, 2]}


def write_volumes(site, acquired):
    rng, rows = np.random.default_rng(acquired), []
    site.mkdir(parents=True)
    for index, label in enumerate(["small", "large"] * 10):
        voxels = rng.normal(100, 5, (12, 12, 6))
        voxels[: 3 if label == "small" else 9] += 200
        image = nibabel.Nifti1Image(voxels.astype(np.int16), np.diag([1, 1, 2, 1]))
        image.to_filename(site / f"{index}.nii.gz")
        rows.append({"file": f"{index}.nii.gz", "label": label, "acquired": acquired})
    write_table(site / "labels.csv", rows)


@pytest.mark.parametrize(("method", "embedding"), [("routed", "slices"), ("dk-ddil", "inflated")])
def test_volumes_run_through_the_same_methods(simulate, tmp_path, method, embedding):
    write_volumes(tmp_path / "data" / "a", 2010)
    write_volumes(tmp_path / "data" / "b", 2020)
    report = simulate(tmp_path / "data", VOLUME | {"volume.embedding": embedding}, method=method)
    assert report["summary"]["final_balanced_accuracy"] == 1


def test_2d_and_3d_sites_are_refused_together(simulate, federation):
    write_volumes(federation / "deep", 2010)
    with pytest.raises(
        InputError, match=r"2D images \(at central, east, north\).*volumes \(at deep\)"
    ):
        simulate(federation)
