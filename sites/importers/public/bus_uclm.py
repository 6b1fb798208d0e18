"""BUS-UCLM: breast ultrasound from one scanner."""

from sites.importers.download import PICTURES, Download, in_mask_folder, outside_mask_folder, stem
from sites.importers.plan import DCRM_VIT, ONE_SITE, Entry, Plan
from sites.importers.rows import pick, read_rows

_SITE = "BUS-UCLM"
_ANSWERS = {"y": "yes", "n": "no"}


def read(download: Download) -> Plan:
    table = download.require("INFO.csv")
    images = download.index(PICTURES, near=table, where=outside_mask_folder)
    masks = download.index(PICTURES, near=table, where=in_mask_folder)
    plan = Plan(_SITE, ONE_SITE)
    plan.expect(f"{DCRM_VIT} (38 patients)", {_SITE: 683})
    for row in read_rows(download, table, "image", "label"):
        name = stem(row["image"])
        if not row["label"]:
            plan.left_out["without a label"] += 1
        elif image := images.get(name):
            flags = pick(row, calliper_marks="marks", doppler="doppler", combined="combined")
            extras = {flag: _ANSWERS.get(cell[:1].lower(), cell) for flag, cell in flags.items()}
            patient = name.partition("_")[0].upper()
            plan.add(_SITE, Entry(image, row["label"], patient, masks.get(name), extras=extras))
        else:
            plan.not_found.append(row["image"])
    return plan
