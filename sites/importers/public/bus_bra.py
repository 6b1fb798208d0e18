"""BUS-BRA: breast ultrasound from one institute, cut by device."""

from sites.importers.download import PICTURES, Download, outside_mask_folder, stem
from sites.importers.plan import DCRM_VIT, Entry, Plan, convention
from sites.importers.rows import pick, read_rows


def read(download: Download) -> Plan:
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
    for row in read_rows(download, table, "id", "case", "pathology", "device"):
        name = stem(row["id"])
        device = row["device"].partition("@")[0].strip()
        if not (row["pathology"] and device):
            plan.left_out["without a pathology or a device"] += 1
        elif image := images.get(name):
            mask = masks.get(f"mask_{name.removeprefix('bus_')}")
            extras = pick(row, histology="histology", birads="birads", side="side")
            plan.add(device, Entry(image, row["pathology"], row["case"], mask, extras=extras))
        else:
            plan.not_found.append(row["id"])
    plan.put_largest_first()
    return plan
