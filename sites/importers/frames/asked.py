"""What a pandas table says of the images that a model is asked about. It needs no labels."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fedsim.errors import InputError, first_few
from sites.catalogue.spec import SiteSpec
from sites.catalogue.tables.columns import BOX, CASE_ID, places_of, roles_in
from sites.catalogue.tables.shared.names import site_key
from sites.catalogue.values.labels import is_blank
from sites.catalogue.values.patient_ids import patient_id, patient_key
from sites.importers.frames.reading import rows_of, site_place

if TYPE_CHECKING:
    from pandas import DataFrame


class Asked(NamedTuple):
    """Each has an entry for each row."""

    files: list[str]
    regions: list[str] | None
    case_ids: list[str] | None
    sites: list[str]
    """Each numbers its own cases."""


def asked_in(table: "DataFrame", region: str | None, *, by_case: bool) -> Asked:
    """`region` and `by_case` are the model's settings."""
    header, *rows = text = rows_of(table)
    roles = roles_in(header, SiteSpec(name="all", path=Path()))
    roles |= {name: places_of(name, header) for name in (BOX, CASE_ID)}

    def cells(role: str) -> list[str]:
        if len(places := roles.get(role, [])) != 1:
            raise InputError(
                f"For this model the table needs one column '{role}', and has: "
                f"{first_few(header, 25)}. Add or rename it."
            )
        return ["" if is_blank(row[places[0]]) else row[places[0]] for row in rows]

    if blank := [str(at) for at, file in enumerate(cells("file")) if not file]:
        raise InputError(f"The table, counted from 0, row {first_few(blank)}: the file is blank.")
    place = site_place(text)
    asked = Asked(
        cells("file"),
        cells(region) if region else None,
        cells(CASE_ID) if by_case else None,
        ["" if place is None else site_key(row[place]) for row in rows],
    )
    if asked.case_ids and "patient_id" in roles:
        owners: dict[tuple[str, str], str] = {}
        for site, case, patient in zip(
            asked.sites, asked.case_ids, cells("patient_id"), strict=True
        ):
            own = patient_key(patient_id(patient))
            if case and own and owners.setdefault((site, patient_key(case)), own) != own:
                raise InputError(
                    f"In the table the case '{case}' has several patients. Give each case an id of "
                    "its own."
                )
    return asked
