"""Find a table's header, and which of its columns holds what."""

import re
import unicodedata
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from fedsim.errors import first_few
from sites.catalogue.case import Listing
from sites.catalogue.spec import SiteSpec
from sites.catalogue.tables.sheets import Line, Sheet, read_sheets
from sites.catalogue.values.boxes import BOX_FORM
from sites.errors import DataError

PACS_KEYS = ("series_uid", "study_uid", "accession")
"""The most exact first."""
CASE_ID, BOX = "case_id", "box"

# An earlier group wins. Two columns of one group are ambiguous.
_SYNONYMS = {
    "file": (
        "file",
        "filepath imagepath imgpath path relativepath",
        "filename imagefile imagefilename imagename imgname files filenames",
        "image img picture photo images",
        "imageid imgid isicid fileid scan volume folder",
    ),
    "label": (
        "label",
        "labels class classname classlabel classification diagnosis dx category finding "
        "findings pathology groundtruth target",
    ),
    "patient_id": (
        "patientid",
        "patient patientnum patientnumber patientno patid pid mrn subject subjectid participantid",
        "lesionid",
        "caseid",
        *("patientcode", "patientkey", "ptid", "personid", "subjectnumber", "participant"),
        *("medicalrecordnumber", "nhsnumber", "hospitalnumber", "pseudonym", "patientname"),
    ),
    "together": ("together",),
    "mask": ("mask", "maskfile maskpath maskfilename maskname masks segmentation"),
    "acquired": (
        "acquired",
        "acquisitiondate dateacquired acquireddate acquiredon acquiredat",
        "studydate examdate examinationdate scandate imagedate capturedate",
        "date",
        "year",
    ),
    "split": ("split", "subset partition datasplit traintest"),
    "accession": ("accession accessionnumber accessionno accessionnum accno",),
    "study_uid": ("studyuid studyinstanceuid",),
    "series_uid": ("seriesuid seriesinstanceuid",),
}
# In a PACS's list of studies these hold a count or a kind of scan, and name no file.
_WORKLIST = ("images", "files", "scan", "volume")
_HEADER_WITHIN = 100


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    columns: dict[str, int]
    """The place of each column that was found, by its usual name."""
    lines: list[Line]
    """Those below the header."""


def sheets_of(path: Path, spec: SiteSpec) -> list[Sheet]:
    stating = (
        f'with encoding = "..." under [sites.{spec.name}] in federation.toml, or under [site] in '
        "site.toml"
    )
    return read_sheets(path, spec.encoding, stating)


def read_table(path: Path, spec: SiteSpec) -> Table:
    """The header is the row, of any sheet or with any delimiter, that names the most columns."""
    found = []
    for sheet in sheets_of(path, spec):
        if top := _top(sheet, spec):
            place = max(range(len(top)), key=lambda index: _score(top[index], spec))
            found.append((sheet, top[place], top[place + 1 :]))
    if not found:
        raise DataError(f"{path} is empty. Add a header, and one row for each image.")
    worksheets = [f for f in found if f[0].name and _score(f[1], spec) >= (True, 2)]
    if len(worksheets) > 1:
        found = [each for each in worksheets if each[0].name.strip().lower() == "labels"]
        if not found:
            names = first_few(sheet.name for sheet, *_ in worksheets)
            problem = f"{path} has several sheets of cases: {names}."
            raise DataError(f"{problem} Join them, or call the one to use 'labels'.")
    sheet, header, below = max(found, key=lambda f: (_score(f[1], spec), len(f[1].cells)))
    lines = [line for line in (*below, *sheet.lines) if line.cells != header.cells]
    if hidden := [str(line.number) for line in lines if line.hidden]:
        raise DataError(
            f"{path} has rows that are hidden or filtered out (line {first_few(hidden)}). "
            "Show them to use them, or delete them."
        )
    return Table(path, header.cells, _columns(path, header.cells, spec), lines)


def with_asked_columns(table: Table, spec: SiteSpec, listing: Listing) -> Table:
    """With `box` and `case_id`, which are read only where a setting asks for them."""
    if listing.region == "mask" and "mask" not in table.columns:
        raise no_column(table.path, "mask", table.header, spec.name)
    found: dict[str, int] = {}
    for role in [BOX] * (listing.region == BOX) + [CASE_ID] * listing.by_case:
        places, given = asked_places(role, table.header, spec), getattr(spec.columns, role)
        if given and not places:
            raise no_column(table.path, given, table.header, spec.name)
        if places[1:]:
            raise DataError(f"{table.path} has several columns '{given or role}'. Keep one.")
        found |= {role: places[0]} if places else {}
    if listing.region == BOX and BOX not in found:
        raise DataError(
            f"{table.path} has no column '{BOX}', which region.by asks for. Add one, with cells "
            f"such as {BOX_FORM}, or name it under [sites.{spec.name}.columns] in federation.toml."
        )
    place = found.get(CASE_ID)
    if place is not None and table.columns.get("patient_id") == place:
        _doubt_patients(table, place, spec, listing)
    return replace(table, columns=table.columns | found)


def asked_places(role: str, header: list[str], spec: SiteSpec) -> list[int]:
    """Of `box` or `case_id`, under the site's own name for it."""
    given = getattr(spec.columns, role)
    return [] if given == "" else places_of(given or role, header)


def _doubt_patients(table: Table, place: int, spec: SiteSpec, listing: Listing) -> None:
    """`case_id` stands for the patient, as it does without the setting."""
    if spec.columns.patient_id or _key(table.header[place]) != _key(CASE_ID):
        return
    without = [name * (index != place) for index, name in enumerate(table.header)]
    for other in roles_in(without, spec).get("patient_id", ()):
        raise DataError(
            f"{table.path}: the patient could be '{table.header[place]}' or "
            f"'{table.header[other]}'. Choose with patient_id = \"{table.header[other]}\" under "
            f"[sites.{spec.name}.columns] in federation.toml."
        )
    listing.cases_are_patients = True


def names_cases(line: Line, spec: SiteSpec) -> bool:
    """Whether the line is a header with a column of files, or of what stands for them."""
    return _score(line, spec)[0]


def places_of(name: str, header: list[str]) -> list[int]:
    """Where a column that the user named is: as spelt, or else as good as."""
    exact = [index for index, cell in enumerate(header) if cell == name.strip()]
    return exact or [index for index, cell in enumerate(header) if _key(cell) == _key(name)]


def no_column(path: Path, name: str, header: list[str], site: str) -> DataError:
    names = first_few(filter(None, header), 25)[:500]
    return DataError(
        f"{path} has no column '{name}', only: {names}. Rename the column, or name it under "
        f"[sites.{site}.columns] in federation.toml."
    )


def _top(sheet: Sheet, spec: SiteSpec) -> list[Line]:
    top: list[Line] = []
    try:
        top.extend(islice(sheet.lines, _HEADER_WITHIN))
    except DataError:
        # Quotation marks need only pair up under the right delimiter, which shows a header.
        if any(names_cases(line, spec) for line in top):
            raise
    return top


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def _always_read(spec: SiteSpec) -> list[tuple[str, str | list[str] | None]]:
    return [(role, given) for role, given in spec.columns if role in _SYNONYMS]


def roles_in(header: list[str], spec: SiteSpec) -> dict[str, list[int]]:
    keys, roles = [_key(cell) for cell in header], _always_read(spec)
    found = {}
    for role, given in roles:
        if given is None:
            groups = (group.split() for group in _SYNONYMS[role])
            matches = ([i for i, key in enumerate(keys) if key in group] for group in groups)
            found[role] = next(filter(None, matches), [])
        elif isinstance(given, str) and given:
            found[role] = places_of(given, header)
    named = {i for role, given in roles if given for i in found.get(role, ())}
    for role, given in roles:
        # Files are often named for their patients, so one column may be both.
        if given is None and role != "patient_id":
            found[role] = [index for index in found[role] if index not in named]
    if spec.columns.case_id and spec.columns.together is None and not found["together"]:
        # Also without by_case, the views of one case must not lie in both training and test.
        found["together"] = places_of(spec.columns.case_id, header)[:1]
    if spec.columns.file is None:
        if any(getattr(spec.columns, role) for role in PACS_KEYS):
            found["file"] = []
        elif any(found.get(role) for role in PACS_KEYS):
            found["file"] = [index for index in found["file"] if keys[index] not in _WORKLIST]
        elif not any(found.get(role) for role in ("file", *PACS_KEYS)):
            found["file"] = [index for index, key in enumerate(keys) if key == "id"]
    return {role: places for role, places in found.items() if places}


def _score(line: Line, spec: SiteSpec) -> tuple[bool, int]:
    found = roles_in(line.cells, spec)
    return any(role in found for role in ("file", *PACS_KEYS)), len(found)


def _columns(path: Path, header: list[str], spec: SiteSpec) -> dict[str, int]:
    found = roles_in(header, spec)
    for role, given in _always_read(spec):
        if isinstance(given, str) and given and role not in found:
            raise no_column(path, given, header, spec.name)
    if not any(role in found for role in ("file", *PACS_KEYS)):
        raise no_column(path, "file", header, spec.name)
    problems = [
        f"{path} has several columns that could be '{role}': "
        f"{', '.join(header[index] for index in places)}. Keep one, or choose it with "
        f'{role} = "{header[places[0]]}" under [sites.{spec.name}.columns] in federation.toml.'
        for role, places in found.items()
        if len(places) > 1
    ]
    if problems:
        raise DataError(problems)
    return {role: places[0] for role, places in found.items()}
