"""Record what this version writes, for later ones to open: python -m tests.releases.make

Run it once for each release. The folders of released versions never change.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np

import fedsim
from server.reporting.export import write_export
from server.store.workspace import Workspace
from tests.helpers import SIDE, write_site, write_table, write_tiny_weights
from tests.server.runs.test_segmentation import MASKS

REMEMBERED = ("run", "status", "method", "order", "classes", "summary")


def record(folder):
    data, backbone = folder / "synthetic", write_tiny_weights(folder / "backbone")
    write_site(data / "north", {"red": 10, "ash": 10}, "2015")
    write_site(data / "east", {"ash": 10, "slate": 10}, "2019", border=128)
    (data / "federation.toml").write_text("synthetic = true")
    settings = {"backbone.name": str(backbone), "image.size": SIDE, "train.epochs": 2}
    places = {"workspace": folder / "workspace", "cache": folder / "cache"}
    report = fedsim.simulate(data, settings=settings, device="cpu", **places)
    write_export(Workspace(folder / "workspace"), None, folder / "model")
    (folder / "images").mkdir()
    for site in report["order"]:
        shutil.copy(data / site / "images/000.png", folder / "images" / f"{site}.png")
    rows = fedsim.load_model(folder / "model", device="cpu").predict(folder / "images")
    expected = {
        "structures": record_masks(folder, settings),
        "report": {key: report[key] for key in REMEMBERED},
        "predictions": [row | {"file": Path(row["file"]).name} for row in rows],
    }
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


def record_masks(folder, settings):
    """A model that segments volumes, and the voxels that it finds in one."""
    site, rng, rows = folder / "synthetic" / "volumes" / "only", np.random.default_rng(0), []
    site.mkdir(parents=True)
    for index in range(15):
        mask, (x, y) = np.zeros((16, 16, 8), np.uint8), rng.integers(0, 6, 2)
        mask[x : x + 7, y : y + 9, :6] = 1
        image = (rng.integers(0, 60, mask.shape) + 150 * mask).astype(np.uint8)
        for name, voxels in ((f"{index}.nii", image), (f"{index}_mask.nii", mask)):
            nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(site / name)
        rows.append({"file": f"{index}.nii", "mask": f"{index}_mask.nii", "acquired": 2020})
    write_table(site / "labels.csv", rows)
    (site.parent / "federation.toml").write_text("synthetic = true")
    settings = settings | MASKS | {"volume.size": [16, 16, 8], "volume.patch": [4, 4, 4]}
    places = {"workspace": folder / "cache" / "workspace", "cache": folder / "cache"}
    fedsim.simulate(site.parent, settings=settings, device="cpu", **places)
    write_export(Workspace(places["workspace"]), None, folder / "masks")
    shutil.copy(site / "0.nii", folder / "volume.nii")
    (row,) = fedsim.load_model(folder / "masks", device="cpu").predict(folder / "volume.nii")
    return row["structures"]


if __name__ == "__main__":
    os.environ.pop("FEDSIM_DATABASE_URL", None)
    target = Path(__file__).parent / fedsim.__version__
    if target.exists():
        sys.exit(f"{target} is on record. Raise the version, or remove it if it was not released.")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEDSIM_PATHS"] = str(Path(scratch, "cache", "paths"))
        record(Path(scratch))
        shutil.copytree(
            scratch, target, ignore=shutil.ignore_patterns("cache", "synthetic", "lock")
        )
    target.chmod(0o755)
