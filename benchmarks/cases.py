"""Make federations with regions and with several images for a case from the breast ultrasound data.

python benchmarks/cases.py FEDERATION DEST

DEST/regions  The benign and malignant images with their masks. Normal ones have no outline.
DEST/views    Two views that are made of each image, by cutting it at random and adding noise.
              In three cases of ten one of them is dropped. No scanner took these views.

Neither sets region.by or by_case, so each can be run with and without.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tomli_w
from PIL import Image

from fedsim.fingerprints import derive_seed
from sites.catalogue.case import Case
from sites.catalogue.federation import Federation, read_federation
from sites.catalogue.spec import SiteSpec
from sites.catalogue.survey import list_cases
from sites.demos.writing import write_labels

Rows = Iterator[dict[str, object]]
SIDE, NOISE, DROPPED = 0.75, 10, 0.3
"""A view's share of each side, its noise in grey levels, and the share of cases with one view."""


def regions(site: SiteSpec, case: Case, _folder: Path) -> Rows:
    if case.label != "normal":
        yield {"file": site.path / case.file, "mask": site.path / case.mask}


def views(site: SiteSpec, case: Case, folder: Path) -> Rows:
    rng, name = np.random.default_rng(derive_seed(0, site.name, case.file)), Path(case.file).stem
    with Image.open(site.path / case.file) as picture:
        pixels = np.asarray(picture.convert("L"))
    size = (SIDE * np.array(pixels.shape)).astype(int)
    for view in range(1 + (rng.random() >= DROPPED)):
        top, left = rng.integers(0, pixels.shape - size + 1)
        cut = rng.normal(pixels[top : top + size[0], left : left + size[1]], NOISE)
        file = f"{name}_{view}.jpg"
        Image.fromarray(cut.clip(0, 255).astype(np.uint8)).save(folder / file, quality=90)
        # Without by_case, only `together` keeps the views of an image without an id in one split.
        yield {"file": file, "case_id": name, "together": "" if case.patient_id else name}


def write(
    source: Federation, folder: Path, rows_of: Callable[[SiteSpec, Case, Path], Rows]
) -> None:
    for site in source.sites:
        (own := folder / site.name).mkdir(parents=True)
        rows = [
            row | {"label": case.label, "patient_id": case.patient_id, "acquired": case.acquired}
            for case in list_cases(site)
            for row in rows_of(site, case, own)
        ]
        write_labels(own, rows)
    text = tomli_w.dumps({"name": f"{source.name}-{folder.name}"})
    (folder / "federation.toml").write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("federation", type=Path)
    parser.add_argument("dest", type=Path)
    given = parser.parse_args()
    source = read_federation(given.federation.resolve())
    for rows_of in (regions, views):
        write(source, given.dest / rows_of.__name__, rows_of)


if __name__ == "__main__":
    main()
