"""Subgroups from DICOM tags, for a site whose table has no such column or that has no table."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fedsim.errors import InputError
from fedsim.metrics.subgroups import Grouping, grouping
from sites.catalogue.case import Case, Listing
from sites.catalogue.files import may_be_dicom, site_files
from sites.catalogue.spec import SiteSpec
from sites.catalogue.values.bands import group_names
from sites.imaging.dicom.headers import is_keyword, read_tags

TAGS = (
    *("PatientAge", "PatientSex", "PatientWeight", "PatientSize", "PatientBodyMassIndex"),
    *("EthnicGroup", "SmokingStatus", "BreastImplantPresent"),
    *("Manufacturer", "ManufacturerModelName", "SoftwareVersions", "Modality"),
    *("BodyPartExamined", "Laterality", "ImageLaterality", "ViewPosition", "PatientPosition"),
    *("Rows", "Columns", "PhotometricInterpretation", "LossyImageCompression", "SliceThickness"),
    *("KVP", "XRayTubeCurrent", "ConvolutionKernel", "DetectorType", "BodyPartThickness"),
    *("MagneticFieldStrength", "ScanningSequence", "MRAcquisitionType", "RepetitionTime"),
    *("EchoTime", "FlipAngle", "TransducerType"),
)
"""A subgroup's name leaves the site. So none of these holds a name, an id, a date or free text."""
_BY_KEY = {tag.lower(): tag for tag in TAGS} | {"age": "PatientAge", "sex": "PatientSex"}
_ZERO_IS_UNKNOWN = ("PatientAge", "PatientWeight", "PatientSize", "PatientBodyMassIndex")


def add_tags(spec: SiteSpec, listing: Listing) -> None:
    """Give the cases those of the listing's subgroups that no column has given."""
    asked = {entry: grouping(entry) for entry in listing.subgroups if entry not in listing.columns}
    cases = [case for case in listing.cases if case.parts or may_be_dicom(case.file)]
    tags = {}
    for entry, (column, _) in asked.items() if cases else ():
        if tag := _BY_KEY.get(re.sub(r"[\W_]", "", column.lower())):
            tags[entry] = tag
        elif is_keyword(column):
            listing.problems.append(
                f"In subgroups, the DICOM tag {column} is refused at {spec.name}: the names of "
                "subgroups leave the site, and this one could identify a patient. Give a column "
                f"of the table, or one of {', '.join(TAGS)}."
            )
    if not tags:
        return
    read = {case.file: _read(spec.path, case, [*tags.values()]) for case in cases}
    found = {case.file: dict(case.subgroups) for case in listing.cases}
    for entry, tag in tags.items():
        typed = {file: _meant(tag, own.get(tag, "")) for file, own in read.items()}
        try:
            names = group_names(Grouping(tag, asked[entry].edges), [*typed.values()])
        except ValueError as error:
            listing.problems.append(f"{spec.path}: the DICOM tag {error}")
            continue
        for file, text in typed.items():
            found[file][entry] = names[text]
        if any(names.values()):
            listing.notes.append(f"The subgroups of '{entry}' come from the DICOM tag {tag}.")
    listing.cases = [
        replace(
            case,
            subgroups=tuple(
                (e, name) for e in listing.subgroups if (name := found[case.file].get(e))
            ),
        )
        for case in listing.cases
    ]


def _read(site: Path, case: Case, tags: Sequence[str]) -> dict[str, str]:
    """From the first DICOM image of the case."""
    path = site / (case.parts or [case.file])[0]
    with suppress(InputError, OSError):  # Decoding reports it.
        for file in (path / name for name in site_files(path)) if path.is_dir() else [path]:
            if values := read_tags(file, tags):
                return values
    return {}


def _meant(tag: str, text: str) -> str:
    """Anonymisers write 000Y for an age, and consoles 0 for a weight that nobody typed."""
    if tag in _ZERO_IS_UNKNOWN and re.fullmatch(r"[0.,]+Y?", text):
        return ""
    return "other" if (tag, text) == ("PatientSex", "O") else text
