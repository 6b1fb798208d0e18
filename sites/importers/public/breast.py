"""Breast ultrasound: BUSI, BUS-BRA and BUS-UCLM."""

import re

from sites.importers.download import (
    PICTURES,
    Download,
    in_mask_folder,
    outside_mask_folder,
    pick,
    stem,
)
from sites.importers.plan import DCRM_VIT, ONE_SITE, Entry, Plan, convention

_BUSI = "BUSI"
_IMAGE = re.compile(r"(benign|malignant|normal) \(\d+\)")
# One picture, filed under two classes. It must not be in both training and test.
_SAME_PICTURE = ("benign (433)", "malignant (145)")

_UCLM = "BUS-UCLM"
_ANSWERS = {"y": "yes", "n": "no"}


def busi(download: Download) -> Plan:
    """BUSI: breast ultrasound in class folders, with the masks among the images."""
    files = download.index(PICTURES)
    images = download.index(PICTURES, where=outside_mask_folder)
    plan = Plan(_BUSI, ONE_SITE)
    plan.expect(DCRM_VIT, {_BUSI: 780})
    for name, image in images.items():
        if match := _IMAGE.fullmatch(name):
            further = [files.get(f"{name}_mask_{number}") for number in range(1, 10)]
            extras = {"further_masks": "|".join(mask.name for mask in further if mask)}
            mask, twin = files.get(f"{name}_mask"), "one picture" * (name in _SAME_PICTURE)
            plan.add(_BUSI, Entry(image, match[1], "", mask, together=twin, extras=extras))
    if not plan.sites[_BUSI]:
        raise download.lacks("images named like 'benign (1).png', as in Dataset_BUSI_with_GT")
    for name in files:
        if _IMAGE.fullmatch(owner := name.removesuffix("_mask")) and owner not in images:
            plan.not_found.append(owner)
    plan.notes.append(
        "BUSI names no patients, so it is split by image and its test scores run high. "
        "'benign (433)' and 'malignant (145)' are one picture, and stay in one split."
    )
    if several := sum(bool(entry.extras["further_masks"]) for entry in plan.entries):
        plan.notes.append(f"Images with several masks: {several}. `mask` names the first.")
    return plan


def bus_bra(download: Download) -> Plan:
    """BUS-BRA: breast ultrasound from one institute, cut by device."""
    table = download.require("bus_data.csv")
    images = download.index(PICTURES, near=table, where=outside_mask_folder)
    masks = download.index(PICTURES, near=table, where=lambda file: file.name.startswith("mask_"))
    plan = Plan(
        "BUS-BRA",
        convention("the device with the most images comes first"),
        hospital="bus-bra",
        paper=f"{DCRM_VIT} (1,064 patients)",
        paper_total=1_875,
    )
    for row in download.rows(table, "id", "case", "pathology", "device"):
        name = stem(row["id"])
        device = row["device"].partition("@")[0].strip()
        if not (row["pathology"] and device):
            plan.left_out["without a pathology or a device"] += 1
        else:
            image, mask = images.get(name), masks.get(f"mask_{name.removeprefix('bus_')}")
            extras = pick(row, histology="histology", birads="birads", side="side")
            entry = Entry(image, row["pathology"], row["case"], mask, extras=extras, name=row["id"])
            plan.add(device, entry)
    plan.put_largest_first()
    return plan


def bus_uclm(download: Download) -> Plan:
    """BUS-UCLM: breast ultrasound from one scanner."""
    table = download.require("INFO.csv")
    images = download.index(PICTURES, near=table, where=outside_mask_folder)
    masks = download.index(PICTURES, near=table, where=in_mask_folder)
    plan = Plan(_UCLM, ONE_SITE)
    plan.expect(f"{DCRM_VIT} (38 patients)", {_UCLM: 683})
    for row in download.rows(table, "image", "label"):
        name = stem(row["image"])
        if not row["label"]:
            plan.left_out["without a label"] += 1
        else:
            image, mask = images.get(name), masks.get(name)
            flags = pick(row, calliper_marks="marks", doppler="doppler", combined="combined")
            extras = {flag: _ANSWERS.get(cell[:1].lower(), cell) for flag, cell in flags.items()}
            patient = name.partition("_")[0].upper()
            entry = Entry(image, row["label"], patient, mask, extras=extras, name=row["image"])
            plan.add(_UCLM, entry)
    return plan
