"""MM-WHS: whole-heart CT and MRI with masks and no classes, cut by modality."""

import re

from sites.importers.download import VOLUMES, Download
from sites.importers.plan import DCRM_VIT, Entry, Plan, convention

_NAME = re.compile(r"((ct|mr)_(?:train|test)_\d+)_(image|label)")
_STRUCTURES = {
    "myocardium": [205],
    "left atrium": [420, 421],  # MR case 1010 has a stray 421.
    "left ventricle": [500],
    "right atrium": [550],
    "right ventricle": [600],
    "aorta": [820],
    "pulmonary artery": [850],
}


def read(download: Download) -> Plan:
    volumes = download.index(VOLUMES)
    found = [match for name in volumes if (match := _NAME.fullmatch(name))]
    if not found:
        raise download.lacks("volumes named like ct_train_1001_image.nii.gz")
    plan = Plan("MM-WHS", convention("CT comes before MR"), structures=_STRUCTURES)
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
