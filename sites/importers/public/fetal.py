"""Fetal ultrasound: FETAL_PLANES_DB and FPUS23."""

import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from fedsim.errors import InputError
from sites.importers.download import PICTURES, Download, folder_and_stem, folder_name, pick, stem
from sites.importers.plan import DCRM_VIT, ONE_SITE, Entry, Plan, convention

_SPLITS = {"1": "train", "0": "test"}

_POSES = ("hdvb", "hdvf", "huvb", "huvf")
_PARTS = {"head": "head", "abdomen": "abdomen", "arm": "arms", "arms": "arms", "legs": "legs"}
_PLANES = ("ac_plane", "bpd_plane", "fl_plane", "no_plane")
_STREAM = re.compile(r"stream_[a-z]{4}_[a-z]+_[hv]")
_PAPER = f"{DCRM_VIT} (all frames, before any is left out)"
_FRAMES = 15_728
_PHANTOM = "phantom"

Frames = dict[tuple[str, str], tuple[str, set[str]]]
"""The pose and the boxed body parts, by stream and file name."""


def fetal_planes(download: Download) -> Plan:
    """FETAL_PLANES_DB: maternal-fetal ultrasound in six planes, cut by scanner."""
    table = download.require("FETAL_PLANES_DB_data.csv", "FETAL_PLANES_DB_data.xlsx")
    images = download.index(PICTURES, near=table)
    plan = Plan(
        "Fetal Planes",
        convention("the scanner with the most images comes first"),
        hospital="fetal-planes",
        paper=f"{DCRM_VIT} (1,792 patients)",
        paper_total=12_400,
    )
    for row in download.rows(table, "image_name", "patient_num", "plane", "us_machine"):
        if not (row["plane"] and row["us_machine"]):
            plan.left_out["without a plane or a scanner"] += 1
        else:
            name, patient = row["image_name"], row["patient_num"]
            extras = pick(row, brain_plane="brain_plane", operator="operator")
            extras["published_split"] = _SPLITS.get(row.get("train", ""), "")
            entry = Entry(images.get(stem(name)), row["plane"], patient, extras=extras, name=name)
            plan.add(row["us_machine"], entry)
    plan.put_largest_first()
    return plan


def fpus23(download: Download) -> Plan:
    """FPUS23: ultrasound streams of a fetal phantom. Frames of a stream are near-copies.

    The DCRM-ViT paper's task where the download has boxes, and else the task that it allows.
    """
    if frames := _annotated_frames(download):
        has_boxes = any(parts for _, parts in frames.values())
        return _by_frame(download, "anatomy" if has_boxes else "pose", frames)
    if any(folder_name(file) in _PLANES for file in download.files):
        return _by_plane(download)
    raise download.lacks("stream_*/annotations.xml, or class folders such as AC_PLANE")


def _by_frame(download: Download, task: str, frames: Frames | None = None) -> Plan:
    """For "anatomy" the poses are the sites, and for "pose" they are the classes."""
    if not (frames := frames or _annotated_frames(download)):
        raise download.lacks("stream_*/annotations.xml")
    plan = Plan(f"FPUS23 {task}", ONE_SITE, groups="streams", paper=_PAPER, paper_total=_FRAMES)
    if by_anatomy := task == "anatomy":
        plan.order_note = convention("the phantom's poses are in alphabetical order")
        plan.sites = {pose: [] for pose in _POSES}
    else:
        plan.expect(_PAPER, {_PHANTOM: _FRAMES})
    images = download.index(PICTURES, key=folder_and_stem)
    for (stream, name), (pose, parts) in frames.items():
        if by_anatomy and len(parts) != 1:
            plan.left_out["with several body parts" if parts else "with no body part"] += 1
        elif not pose:
            plan.left_out["without a pose"] += 1
        else:
            site, label = (pose, min(parts)) if by_anatomy else (_PHANTOM, pose)
            image = images.get(f"{stream}/{stem(name)}")
            plan.add(site, Entry(image, label, stream, name=f"{stream}/{name}"))
    return plan


def _by_plane(download: Download) -> Plan:
    images = download.index(
        PICTURES, where=lambda f: folder_name(f) in _PLANES, key=folder_and_stem
    )
    if not images:
        raise download.lacks("images in AC_PLANE, BPD_PLANE, FL_PLANE or NO_PLANE")
    plan = Plan("FPUS23 plane", ONE_SITE, groups="streams")
    for name, image in images.items():
        stream = _STREAM.search(name)
        label = folder_name(image).replace("_", " ")
        plan.add(_PHANTOM, Entry(image, label, stream[0] if stream else ""))
    if loose := sum(not _STREAM.search(name) for name in images):
        plan.notes.append(
            f"Images that name no stream: {loose:,}. They are split by image, so near-copies can "
            "fall in both training and test, which inflates the scores."
        )
    return plan


def _annotated_frames(download: Download) -> Frames:
    """Poses and boxes come in two files for each stream, or in one. They are merged by frame."""
    frames: Frames = {}
    for path in download.files:
        stream = folder_name(path)
        if path.name.lower() != "annotations.xml" or not stream.startswith("stream"):
            continue
        for image in _images_in(path):
            name = image.get("name", "").rpartition("/")[2]
            pose, parts = frames.get((stream, name), ("", set()))
            words = [(word.text or "").strip().lower() for word in image.iterfind("tag/attribute")]
            pose = next((w for w in [*words, pose, *stream.split("_")] if w in _POSES), "")
            labels = {box.get("label", "").lower() for box in image.iterfind("box")}
            frames[stream, name] = pose, parts | {_PARTS[part] for part in labels & _PARTS.keys()}
    return dict(sorted(frames.items()))


def _images_in(path: Path) -> Iterator[ElementTree.Element]:
    try:
        return ElementTree.parse(path).iter("image")
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not valid XML ({error}). Download it again.") from error


FPUS23_VARIANTS = {
    "anatomy": lambda download: _by_frame(download, "anatomy"),
    "pose": lambda download: _by_frame(download, "pose"),
    "plane": _by_plane,
}
