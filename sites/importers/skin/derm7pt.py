"""derm7pt: the dermoscopic image of each case, without its clinical photograph."""

from pathlib import Path

from sites.importers.download import PICTURES, Download, folder_and_stem
from sites.importers.rows import pick, read_rows
from sites.importers.skin.listing import Listed, diagnosis

TABLE = "meta/meta.csv"


def read(download: Download) -> list[Listed]:
    # Other sources may bring a meta.csv too, so its folder is part of what is looked for.
    table = download.index((".csv",), key=folder_and_stem).get(TABLE)
    if not table:
        return []
    images = download.index(PICTURES, near=table, key=folder_and_stem)
    return [
        Listed(
            row["derm"],
            images.get(folder_and_stem(Path("meta/images", row["derm"].replace("\\", "/")))),
            diagnosis(row["diagnosis"]),
            row["case_num"],
            extras=pick(row, sex="sex", body_site="location", subtype="diagnosis"),
        )
        for row in read_rows(download, table, "case_num", "diagnosis", "derm")
    ]
