"""MILK10k: the dermoscopic image of each lesion, without its clinical close-up."""

from pathlib import Path

from sites.importers.download import Download, stem
from sites.importers.rows import pick, read_rows
from sites.importers.skin.listing import Listed, one_hot_diagnosis

TABLE = "MILK10k_Training_GroundTruth.csv"


def read(download: Download, pictures: dict[str, Path]) -> list[Listed]:
    truth = download.find(TABLE)
    if not truth:
        return []
    metadata = download.require("MILK10k_Training_Metadata.csv", "metadata.csv")
    labels = {
        row["lesion_id"]: one_hot_diagnosis(row) for row in read_rows(download, truth, "lesion_id")
    }
    return [
        Listed(
            row["isic_id"],
            pictures.get(stem(row["isic_id"])),
            labels.get(row["lesion_id"], ""),
            row["lesion_id"],
            extras=pick(
                row, age="age_approx", body_site="site", sex="sex", skin_tone="skin_tone_class"
            ),
        )
        for row in read_rows(download, metadata, "lesion_id", "image_type", "isic_id")
        if row["image_type"].lower() == "dermoscopic"
    ]
