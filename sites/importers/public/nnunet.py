"""nnU-Net 1 and 2, and the Medical Segmentation Decathlon. Each dataset.json describes a site."""

import re
from pathlib import Path

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from fedsim.errors import InputError, first_few
from fedsim.settings.files import explain
from fedsim.tasks import task_for
from fedsim.text import read_text
from sites.catalogue.files import without_suffix
from sites.importers.download import Download
from sites.importers.plan import ONE_SITE, Entry, Plan, convention

_NUMBERED = re.compile(r"\A(Dataset|Task)\d+_(?=.)")
_CHANNEL = re.compile(r"_00\d\d\Z")
_PARTS = {"Tr": "train", "Va": "validation", "Ts": "test"}
_OF_COPIES = "dataset_fingerprint.json"
"""nnU-Net keeps it, and a copy of dataset.json, beside its preprocessed data and its results."""


class _Files(BaseModel):
    images: list[str]
    label: str


class _Description(BaseModel):
    channels: dict[int, str] = Field(
        validation_alias=AliasChoices("channel_names", "modality"), min_length=1
    )
    labels: dict[str, int | list[int] | str]
    """Each name's values or, before nnU-Net 2, each value's name."""
    dataset: dict[str, _Files] = {}
    """In place of imagesTr and labelsTr."""


def read(download: Download, channel: str | None = None) -> Plan:
    """`channel` is a name or a number from dataset.json."""
    files = [file for file in download.files if file.name.lower() == "dataset.json"]
    images = {file.parent for file in download.files}
    copies = {file.parent for file in download.files if file.name == _OF_COPIES}
    described = {file.parent: _describe(file, download.encoding) for file in files}
    described = {
        folder: description
        for folder, description in described.items()
        if folder / "imagesTr" in images or (description.dataset and folder not in copies)
    }
    if not described:
        raise download.lacks("a dataset.json beside a folder imagesTr")
    names = {folder: _NUMBERED.sub("", folder.name) for folder in described}
    if len({*names.values()}) < len(names):
        names = {folder: folder.relative_to(download.root).as_posix() for folder in described}
    order = convention("the largest site comes first") if len(names) > 1 else ONE_SITE
    plan = Plan(_NUMBERED.sub("", download.root.name), order)
    plan.settings["task"] = task_for("mask").name
    modalities, volumes = set[str](), set[int]()
    for folder, description in described.items():
        site, number = names[folder], _channel(folder, description, channel)
        modalities.add(description.channels[number].upper())
        plan.own_keys[site] = {"structures": _structures(folder, description)}
        for entry, is_stacked in _cases(download, folder, description, number):
            if entry.file and not entry.mask:
                plan.left_out["without a mask"] += 1
                continue
            plan.add(site, entry)
            volumes |= {number} if is_stacked else set()
    if ("CT" in modalities and len(modalities) > 1) or len(volumes) > 1:
        raise InputError(
            f"The data sets in {download.root} mix CT with other images, or keep the channel at "
            "different places in their 4D files. Import those that are alike together."
        )
    plan.settings |= {"image.modality": "CT"} if "CT" in modalities else {}
    plan.settings |= {"image.volume": volumes.pop()} if volumes else {}
    plan.put_largest_first()
    plan.notes.append(
        "This layout names no patients. If one has several cases, fill in patient_id in labels.csv."
    )
    return plan


def _describe(file: Path, encoding: str | None) -> _Description:
    text = read_text(file, encoding, "Save it as UTF-8, or state its encoding with --encoding.")
    try:
        return _Description.model_validate_json(text)
    except ValidationError as error:
        raise InputError(f"{file}: {explain(error)}. Write it as nnU-Net does.") from None


def _channel(folder: Path, description: _Description, wanted: str | None) -> int:
    channels = description.channels
    asked = wanted and wanted.casefold()
    found = [n for n, name in channels.items() if asked in (None, str(n), name.casefold())]
    if len(found) != 1:
        listed = first_few((f"{number} ({name})" for number, name in channels.items()), 12)
        raise InputError(
            f"{folder} has the channels {listed}, and fedsim reads one. Give --variant its number "
            "or its name."
        )
    return found[0]


def _structures(folder: Path, description: _Description) -> dict[str, list[int]]:
    """Regions may hold each other. A value then goes to the smallest region that has it."""
    regions: dict[str, set[int]] = {}
    for key, given in description.labels.items():
        if isinstance(given, str) and not (key.isdecimal() or given.isdecimal()):
            raise InputError(
                f"{folder / 'dataset.json'} gives the label '{key}' no number. Add it."
            )
        if isinstance(given, str):
            key, given = (given, int(key)) if key.isdecimal() else (key, int(given))
        regions.setdefault(key, set()).update(given if isinstance(given, list) else [given])
    if "ignore" in regions:
        raise InputError(
            f"{folder} has nnU-Net's label 'ignore', and fedsim needs whole masks. Keep only the "
            "cases that are outlined throughout, and remove that label from dataset.json."
        )
    structures, taken = {"background": [0]}, {0}
    for name, values in sorted(regions.items(), key=lambda region: len(region[1])):
        if own := sorted(values - taken):
            structures[f"rest of {name}" if values & taken else name] = own
        taken |= values
    return structures


def _cases(
    download: Download, folder: Path, description: _Description, channel: int
) -> list[tuple[Entry, bool]]:
    """With whether all the channels lie in that one file, as in the Decathlon."""
    if description.dataset:
        return [(_listed(folder, *case, channel), False) for case in description.dataset.items()]
    cases = []
    for part, split in _PARTS.items():
        images, masks = (
            _stems(download, folder / f"{kind}{part}") for kind in ("images", "labels")
        )
        # AMOS numbers its cases as nnU-Net numbers channels, but has no amos_0000.
        cut = {stem: _CHANNEL.sub("", stem) for stem in images.keys() - masks}
        unmasked = {name if f"{name}_0000" in images else stem for stem, name in cut.items()}
        for name in sorted(unmasked.union(masks)):
            image = images.get(name) or images.get(f"{name}_{channel:04d}")
            extras = {"published_split": split}
            entry = Entry(image, "", "", masks.get(name), extras=extras, name=name)
            cases.append((entry, name in images and len(description.channels) > 1))
    return cases


def _listed(folder: Path, name: str, files: _Files, channel: int) -> Entry:
    image, mask = (folder / file for file in ([*files.images[channel:], ""][0], files.label))
    image_there, mask_there = (path.resolve() if path.is_file() else None for path in (image, mask))
    return Entry(image_there, "", "", mask_there, name=name)


def _stems(download: Download, folder: Path) -> dict[str, Path]:
    found = (file for file in download.files if file.parent == folder)
    return {stem: file for file in found if (stem := without_suffix(file.name)) != file.name}
