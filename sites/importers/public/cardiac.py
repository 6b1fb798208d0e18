"""The heart: ACDC and MM-WHS."""

import re
from pathlib import Path

from fedsim.errors import InputError
from fedsim.text import read_text
from sites.importers.download import VOLUMES, Download, folder_and_stem, pick
from sites.importers.plan import DCRM_VIT, ONE_SITE, Entry, Plan, convention

_ACDC = "ACDC"
_SPLITS = {"training": "train", "testing": "test"}
_ACDC_STRUCTURES = {"right ventricle": [1], "myocardium": [2], "left ventricle": [3]}

_WHS_NAME = re.compile(r"((ct|mr)_(?:train|test)_\d+)_(image|label)")
_WHS_STRUCTURES = {
    "myocardium": [205],
    "left atrium": [420, 421],  # MR case 1010 has a stray 421.
    "left ventricle": [500],
    "right atrium": [550],
    "right ventricle": [600],
    "aorta": [820],
    "pulmonary artery": [850],
}


def acdc(download: Download) -> Plan:
    """ACDC: cardiac cine MRI. A case is a patient's volume at end-diastole or at end-systole."""
    infos = download.index(("info.cfg",), key=lambda file: file.parent.name)
    if not infos:
        raise download.lacks("patient folders with an Info.cfg, as in training/patient001")
    volumes = download.index(VOLUMES, key=folder_and_stem)
    plan = Plan(_ACDC, ONE_SITE, structures=_ACDC_STRUCTURES)
    plan.expect(f"{DCRM_VIT} (150 patients, here with two cases each)", {_ACDC: 300})
    for patient, path in infos.items():
        info = _read_info(path, download.encoding)
        for phase in ("ed", "es"):
            name = f"{patient}_frame{int(info[phase]):02d}"
            key = f"{patient}/{name}".lower()
            mask = volumes.get(f"{key}_gt")
            if key not in volumes:
                plan.not_found.append(f"{name}.nii.gz")
            elif not (info.get("group") or mask):
                plan.left_out["with neither a group nor a mask"] += 1
            else:
                extras = {"phase": phase.upper()} | pick(info, height="height", weight="weight")
                extras["published_split"] = _SPLITS.get(path.parent.parent.name.lower(), "")
                entry = Entry(volumes[key], info.get("group", ""), patient, mask, extras=extras)
                plan.add(_ACDC, entry)
    if unmasked := sum(entry.mask is None for entry in plan.sites[_ACDC]):
        plan.notes.append(f"Cases without a mask: {unmasked}.")
    return plan


def mm_whs(download: Download) -> Plan:
    """MM-WHS: whole-heart CT and MRI with masks and no classes, cut by modality."""
    volumes = download.index(VOLUMES)
    found = [match for name in volumes if (match := _WHS_NAME.fullmatch(name))]
    if not found:
        raise download.lacks("volumes named like ct_train_1001_image.nii.gz")
    plan = Plan("MM-WHS", convention("CT comes before MR"), structures=_WHS_STRUCTURES)
    plan.expect(f"{DCRM_VIT} (it also counts test volumes)", {"CT": 60, "MR": 60})
    for case, modality in dict.fromkeys((match[1], match[2]) for match in found):
        image, mask = volumes.get(f"{case}_image"), volumes.get(f"{case}_label")
        if not image:
            plan.not_found.append(f"{case}_image.nii.gz")
        elif not mask:
            plan.left_out["without a mask"] += 1
        else:
            plan.add(modality.upper(), Entry(image, "", case, mask))
    plan.notes.append("MM-WHS has masks and no classes, so give --task segmentation.")
    return plan


def _read_info(path: Path, encoding: str | None) -> dict[str, str]:
    text = read_text(path, encoding, "Save it as UTF-8, or state its encoding with --encoding.")
    pairs = (line.partition(":") for line in text.splitlines())
    info = {key.strip().lower(): value.strip() for key, _, value in pairs}
    if not all(info.get(phase, "").isdecimal() for phase in ("ed", "es")):
        raise InputError(
            f"{path} lacks the frame numbers, as in 'ED: 1' and 'ES: 12'. Download it again."
        )
    return info
