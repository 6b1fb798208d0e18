"""ACDC: cardiac cine MRI. A case is a patient's volume at end-diastole or at end-systole."""

from pathlib import Path

from fedsim.errors import InputError
from fedsim.text import read_text
from sites.importers.download import VOLUMES, Download, folder_and_stem
from sites.importers.plan import DCRM_VIT, ONE_SITE, Entry, Plan
from sites.importers.rows import pick

_SITE = "ACDC"
_SPLITS = {"training": "train", "testing": "test"}
_STRUCTURES = {"right ventricle": [1], "myocardium": [2], "left ventricle": [3]}


def read(download: Download) -> Plan:
    infos = download.index(("info.cfg",), key=lambda file: file.parent.name)
    if not infos:
        raise download.lacks("patient folders with an Info.cfg, as in training/patient001")
    volumes = download.index(VOLUMES, key=folder_and_stem)
    plan = Plan(_SITE, ONE_SITE, structures=_STRUCTURES)
    plan.expect(f"{DCRM_VIT} (150 patients, here with two cases each)", {_SITE: 300})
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
                plan.add(_SITE, entry)
    if unmasked := sum(entry.mask is None for entry in plan.sites[_SITE]):
        plan.notes.append(f"Cases without a mask: {unmasked}.")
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
