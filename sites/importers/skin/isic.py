"""ISIC 2019. Its training set holds MSK, HAM10000 and BCN; its test set is the paper's 'Others'."""

from pathlib import Path

from sites.importers.download import Download, stem
from sites.importers.rows import pick, read_rows
from sites.importers.skin.listing import Listed, one_hot_diagnosis

TRAINING = "ISIC_2019_Training_GroundTruth.csv"
TEST = "ISIC_2019_Test_GroundTruth.csv"

_SITES = {"HAM": "HAM10000", "BCN": "BCN"}


def read_training(download: Download, pictures: dict[str, Path]) -> dict[str, list[Listed]]:
    """By site, which only the prefix of the lesion's id tells."""
    sites: dict[str, list[Listed]] = {"MSK": [], "HAM10000": [], "BCN": []}
    if truth := download.find(TRAINING):
        metadata = _metadata(download, "ISIC_2019_Training_Metadata")
        if not metadata:
            raise download.lacks("ISIC_2019_Training_Metadata.csv, which tells the sites apart")
        for row in _join(
            download, truth, read_rows(download, metadata, "image", "lesion_id"), pictures
        ):
            sites[_SITES.get(row.lesion[:3].upper(), "MSK")].append(row)
    return sites


def read_test(download: Download, pictures: dict[str, Path]) -> list[Listed]:
    truth = download.find(TEST)
    if not truth:
        return []
    metadata = _metadata(download, "ISIC_2019_Test_Metadata")
    return _join(
        download, truth, read_rows(download, metadata, "image") if metadata else [], pictures
    )


def _metadata(download: Download, name: str) -> Path | None:
    """Edited copies circulate under longer names."""
    copies = download.index((".csv",), where=lambda file: file.name.startswith(name))
    return download.find(f"{name}.csv", *copies)


def _join(
    download: Download, truth: Path, metadata: list[dict[str, str]], pictures: dict[str, Path]
) -> list[Listed]:
    about = {_plain(row["image"]): row for row in metadata}
    listed = []
    for row in read_rows(download, truth, "image", "mel", "nv"):
        name = _plain(row["image"])
        facts = about.get(name, {})
        extras = pick(facts, age="age_approx", body_site="anatom_site_general")
        listed.append(
            Listed(
                row["image"],
                pictures.get(stem(row["image"])) or pictures.get(name),
                one_hot_diagnosis(row),
                facts.get("lesion_id", ""),
                mask=pictures.get(f"{name}_segmentation"),
                extras=extras | {"sex": facts.get("sex") or facts.get("gender", "")},
            )
        )
    return listed


def _plain(name: str) -> str:
    return stem(name).removesuffix("_downsampled")
