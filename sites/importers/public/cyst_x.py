"""Cyst-X: pancreas MRI from seven centres, in three classes of risk."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fedsim.errors import InputError
from sites.catalogue.values.labels import is_blank
from sites.importers.download import VOLUMES, Download, in_mask_folder, stem
from sites.importers.plan import DK_DDIL, Entry, Plan, convention

_PAPER = {"NYU": 150, "MCF": 134, "NU": 186, "AHN": 16, "MCA": 24, "IU": 74, "EMC": 78}
_CENTRES = {name.lower(): name for name in _PAPER} | {"cad": "MCF", "northwestern": "NU"}
_RISKS = {"0": "no risk", "1": "low risk", "2": "high risk"}
_RISK_COLUMN = "risk assessment"
# The authors' loader takes the workbook's sixth column, whatever it is called.
_RISK_PLACE = 5
_SEQUENCES = ("t1", "t2")
_ORDER = convention("the centres are as the DK-DDIL paper lists them")
_WHOLE_SCANS = {"segmentation", "ipmn_images_masks"}


def read(download: Download, sequence: str = "t1") -> Plan:
    table = download.require(*(f"IPMN_labels_{sequence}_total.{end}" for end in ("csv", "xlsx")))
    plan = Plan(f"Cyst-X {sequence.upper()}", _ORDER)
    if sequence == "t1":
        plan.expect(DK_DDIL, _PAPER)
        plan.notes.append("The paper's surplus of 10 at IU equals IU's rows without a risk class.")
    else:
        plan.sites = {centre: [] for centre in _PAPER}
    images, masks = _volumes(download, table, sequence, plan)
    for name, risk in _risks(download, table):
        if known := _centre_and_label(name, risk, plan):
            (centre, label), key = known, stem(name)
            plan.add(centre, Entry(images.get(key), label, key, masks.get(key), name=name))
    return plan


def read_both(download: Download) -> Plan:
    """A patient's T1 and T2 can have different ids, so only the publishers' table pairs them."""
    table = download.require("IPMN_labels_total.xlsx", "IPMN_labels_total.csv")
    plan = Plan("Cyst-X T1 and T2", _ORDER, {centre: [] for centre in _PAPER})
    wholes, masks, crops = (
        {sequence: _index(download, table, sequence, kind) for sequence in _SEQUENCES}
        for kind in ("whole", "mask", "crop")
    )
    plan.settings["by_case"] = True
    if outlined := all(wholes.values()) and all(masks.values()):
        plan.settings["region.by"] = "mask"
        plan.notes.append("A run crops each scan to its mask, and gives each patient one answer.")
    elif all(crops.values()):
        plan.notes.append("These are the publishers' crops. A run gives each patient one answer.")
    else:
        raise download.lacks("T1 and T2 as crops, or as whole scans with their masks")
    ids = {sequence: f"patient id {sequence}" for sequence in _SEQUENCES}
    for row in download.rows(table, *ids.values(), _RISK_COLUMN):
        names = {sequence: row[key] for sequence, key in ids.items() if not is_blank(row[key])}
        first = next(iter(names.values()), "")
        if not (known := _centre_and_label(first, row[_RISK_COLUMN], plan)):
            continue
        (centre, label), patient = known, stem(first)
        for sequence, name in names.items():
            image = (wholes if outlined else crops)[sequence].get(stem(name))
            mask = masks[sequence].get(stem(name)) if outlined else None
            if image and outlined and not mask:
                plan.left_out["naming a scan that has no mask"] += 1
                continue
            entry = Entry(image, label, patient, mask, case_id=patient, name=f"{sequence}/{name}")
            plan.add(centre, entry)
    return plan


VARIANTS: dict[str, Callable[[Download], Plan]] = {
    **{sequence: partial(read, sequence=sequence) for sequence in _SEQUENCES},
    "both": read_both,
}


def _centre_and_label(name: str, risk: str, plan: Plan) -> tuple[str, str] | None:
    """None for a row that `plan` leaves out."""
    centre = _CENTRES.get(re.split(r"[^a-z]", name.lower(), maxsplit=1)[0])
    label = _RISKS.get(risk.removesuffix(".0"))
    if centre and label:
        return centre, label
    plan.left_out["whose id names no known centre" if label else "without a risk class"] += 1
    return None


def _risks(download: Download, table: Path) -> list[tuple[str, str]]:
    header, *rows = download.grid(table)
    if _RISK_COLUMN in header:
        place = header.index(_RISK_COLUMN)
    elif len(header) > _RISK_PLACE:
        place = _RISK_PLACE
    else:
        raise InputError(
            f"{table} has neither a column '{_RISK_COLUMN}' nor a sixth column. "
            "Use the table as it was published."
        )
    return [(row[0], row[place] if place < len(row) else "") for row in rows]


def _index(download: Download, table: Path, sequence: str, wanted: str) -> dict[str, Path]:
    """T1 and T2, crops, whole scans and masks share file names: only folders tell them apart."""

    def kind(file: Path) -> str:
        folders = [part.lower() for part in reversed(file.parts[-5:-1])]
        named = next((name[:2] for name in folders if re.match(r"t[12](_|$)", name)), None)
        if not (named or in_mask_folder(file)):
            return "unsorted"
        if named != sequence:
            return "other"
        if in_mask_folder(file):
            return "mask"
        return "whole" if _WHOLE_SCANS & set(folders[:3]) else "crop"

    return download.index(VOLUMES, near=table, where=lambda file: kind(file) == wanted)


def _volumes(
    download: Download, table: Path, sequence: str, plan: Plan
) -> tuple[dict[str, Path], dict[str, Path]]:
    index = partial(_index, download, table, sequence)
    if crops := index("crop"):
        # The masks are drawn on the whole scans, so they do not fit the crops.
        return crops, {}
    if whole := index("whole"):
        plan.notes.append("These are whole scans. The paper used crops, which were not found.")
        return whole, index("mask")
    if unsorted := index("unsorted"):
        plan.notes.append(f"No folder names the sequence. The volumes are taken to be {sequence}.")
        return unsorted, {}
    raise download.lacks(f".nii.gz volumes in a folder {sequence}_clean_ROI or {sequence}/images")
