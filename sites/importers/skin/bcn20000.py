"""BCN20000 as its authors publish it. Only its training set has diagnoses."""

from pathlib import Path

from sites.catalogue.values.dates import parse_date
from sites.importers.download import Download, stem
from sites.importers.rows import pick, read_rows
from sites.importers.skin.listing import Listed, diagnosis

TABLE = "bcn_20k_train.csv"


def read(download: Download, pictures: dict[str, Path]) -> list[Listed]:
    table = download.find(TABLE)
    if not table:
        return []
    return [
        Listed(
            row["bcn_filename"],
            pictures.get(stem(row["bcn_filename"])),
            diagnosis(row["diagnosis"]),
            row["lesion_id"],
            acquired=_day(row.get("capture_date", "")),
            extras=pick(row, age="age_approx", body_site="anatom_site_general", sex="sex"),
        )
        for row in read_rows(download, table, "bcn_filename", "diagnosis", "lesion_id")
    ]


def _day(text: str) -> str:
    """Blank if it is no date: the order of sites is given, so a run can do without it."""
    try:
        return parse_date(text).isoformat()
    except ValueError:
        return ""
