"""FETAL_PLANES_DB: maternal-fetal ultrasound in six planes, cut by scanner."""

from sites.importers.download import PICTURES, Download, stem
from sites.importers.plan import DCRM_VIT, Entry, Plan, convention
from sites.importers.rows import pick, read_rows

_SPLITS = {"1": "train", "0": "test"}


def read(download: Download) -> Plan:
    table = download.require("FETAL_PLANES_DB_data.csv", "FETAL_PLANES_DB_data.xlsx")
    images = download.index(PICTURES, near=table)
    plan = Plan(
        "Fetal Planes",
        convention("the scanner with the most images comes first"),
        hospital="fetal-planes",
        paper=f"{DCRM_VIT} (1,792 patients)",
        paper_total=12_400,
    )
    for row in read_rows(download, table, "image_name", "patient_num", "plane", "us_machine"):
        if not (row["plane"] and row["us_machine"]):
            plan.left_out["without a plane or a scanner"] += 1
        elif image := images.get(stem(row["image_name"])):
            extras = pick(row, brain_plane="brain_plane", operator="operator")
            extras["published_split"] = _SPLITS.get(row.get("train", ""), "")
            plan.add(
                row["us_machine"], Entry(image, row["plane"], row["patient_num"], extras=extras)
            )
        else:
            plan.not_found.append(row["image_name"])
    plan.put_largest_first()
    return plan
