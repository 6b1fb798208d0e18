"""Record what this version writes, for later ones to open: python -m tests.releases.make

Run it once for each release. The folders of released versions never change.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import fedsim
from server.export import write_export
from server.store.workspace import Workspace
from tests.helpers import SIDE, write_site, write_tiny_weights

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
        "report": {key: report[key] for key in REMEMBERED},
        "predictions": [row | {"file": Path(row["file"]).name} for row in rows],
    }
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    os.environ.pop("FEDSIM_DATABASE_URL", None)
    target = Path(__file__).parent / fedsim.__version__
    if target.exists():
        sys.exit(f"{target} is on record. Raise the version, or remove it if it was not released.")
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch))
        shutil.copytree(
            scratch, target, ignore=shutil.ignore_patterns("cache", "synthetic", "lock")
        )
    target.chmod(0o755)
