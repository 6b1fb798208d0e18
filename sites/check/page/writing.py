"""Write a check's findings as one HTML page, which loads nothing and holds patients' images."""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedsim.errors import InputError
from fedsim.io.files import write_atomically
from sites.cases.manifest import Manifest
from sites.catalogue.case import SPLITS
from sites.check import printing, shortcut
from sites.check.findings import Findings, SiteFindings
from sites.check.page import measuring, sheet

_MARK = b'<meta name="generator" content="fedsim check">'
"""By this line of page.html an earlier page is known."""


def check_place(file: Path) -> None:
    """Before the work is done: whether `write_page` may write there."""
    if file.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"Give --html a file whose name ends in .html, not {file}.")
    try:
        if file.is_dir() or not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
            raise _unwritable(file)
        if os.path.lexists(file) and _MARK not in file.read_bytes():
            raise InputError(f"{file} exists, and is no page of a check. Give --html another name.")
    except OSError as error:
        raise _unwritable(file) from error


def write_page(file: Path, findings: Findings) -> None:
    """Only its owner can read it. An earlier page is replaced, so that no stale copy is left."""
    check_place(file)
    measured = findings.measured
    assert measured, "only a check that measured the images has a page"
    manifests = [site.manifest for site in findings.sites if site.manifest]
    classes = sorted({name for own in manifests for c in own.cases for name in own.classes_of(c)})
    pages = Environment(
        loader=PackageLoader("sites.check", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    page = pages.get_template("page.html").render(
        findings=findings,
        sites=[
            (site, site.manifest and _seen(site, site.manifest, classes, measured))
            for site in findings.sites
        ],
        colours={name: sheet.colour(place) for place, name in enumerate(classes)},
        settings=measured.settings,
        day=datetime.now(UTC).astimezone().date(),
        printing=printing,
        measuring=measuring,
        threshold=shortcut.THRESHOLD,
    )
    try:
        write_atomically(file, page.encode(errors="replace"), secret=True)
    except OSError as error:
        raise _unwritable(file) from error


def _seen(
    site: SiteFindings, manifest: Manifest, classes: list[str], measured: measuring.Measuring
) -> dict[str, Any]:
    settings, counts = measured.settings, [manifest.counts(split) for split in SPLITS]
    floor = max(settings.min_class_size, site.spec.min_class_size)
    return {
        "counts": {
            name: own for name in classes if any(own := [each.get(name, 0) for each in counts])
        },
        "measures": [measured.found[manifest.digests[c.file]] for c in manifest.select("train")],
        "samples": sheet.samples(site.spec.path, manifest, floor, classes, settings),
    }


def _unwritable(file: Path) -> InputError:
    return InputError(f"Cannot write {file}. Give --html a file in a folder that you may write to.")
