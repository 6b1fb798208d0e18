"""BUSI: breast ultrasound in class folders, with the masks among the images."""

import re

from sites.importers.download import PICTURES, Download, outside_mask_folder
from sites.importers.plan import DCRM_VIT, ONE_SITE, Entry, Plan

_SITE = "BUSI"
_IMAGE = re.compile(r"(benign|malignant|normal) \(\d+\)")
# One picture, filed under two classes. It must not be in both training and test.
_SAME_PICTURE = ("benign (433)", "malignant (145)")


def read(download: Download) -> Plan:
    files = download.index(PICTURES)
    images = download.index(PICTURES, where=outside_mask_folder)
    plan = Plan(_SITE, ONE_SITE)
    plan.expect(DCRM_VIT, {_SITE: 780})
    for name, image in images.items():
        if match := _IMAGE.fullmatch(name):
            further = [files.get(f"{name}_mask_{number}") for number in range(1, 10)]
            extras = {"further_masks": "|".join(mask.name for mask in further if mask)}
            mask, twin = files.get(f"{name}_mask"), "one picture" * (name in _SAME_PICTURE)
            plan.add(_SITE, Entry(image, match[1], "", mask, together=twin, extras=extras))
    if not plan.sites[_SITE]:
        raise download.lacks("images named like 'benign (1).png', as in Dataset_BUSI_with_GT")
    for name in files:
        if _IMAGE.fullmatch(owner := name.removesuffix("_mask")) and owner not in images:
            plan.not_found.append(owner)
    plan.notes.append(
        "BUSI names no patients, so it is split by image and its test scores run high. "
        "'benign (433)' and 'malignant (145)' are one picture, and stay in one split."
    )
    if several := sum(bool(entry.extras["further_masks"]) for entry in plan.sites[_SITE]):
        plan.notes.append(f"Images with several masks: {several}. `mask` names the first.")
    return plan
