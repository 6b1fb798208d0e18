"""HAM10000 as its authors publish it."""

from pathlib import Path

from sites.importers.download import Download, stem
from sites.importers.rows import pick, read_rows
from sites.importers.skin.listing import Listed, diagnosis

TABLES = ("HAM10000_metadata.csv", "HAM10000_metadata.tab", "HAM10000_metadata")


def read(download: Download, pictures: dict[str, Path]) -> list[Listed]:
    table = download.find(*TABLES)
    if not table:
        return []
    return [
        Listed(
            row["image_id"],
            pictures.get(stem(row["image_id"])),
            diagnosis(row["dx"]),
            row["lesion_id"],
            mask=pictures.get(f"{stem(row['image_id'])}_segmentation"),
            extras=pick(row, age="age", body_site="localization", sex="sex", origin="dataset"),
        )
        for row in read_rows(download, table, "lesion_id", "image_id", "dx")
    ]
