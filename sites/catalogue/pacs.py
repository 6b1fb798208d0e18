"""Cases from DICOM tags: which files form a series, and whose and how old it is."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedsim.errors import InputError, first_few
from sites.catalogue.case import Case, Listing
from sites.catalogue.files import folder_of, may_be_dicom, site_files, without_suffix
from sites.catalogue.spec import SiteSpec
from sites.catalogue.values.dates import is_plausible
from sites.catalogue.values.patient_ids import patient_id
from sites.imaging.dicom.headers import DicomHeader, best_series, read_header, series_keys
from sites.imaging.formats import detect_format

STUDY_AS_PATIENT = "DICOM study "
"""Begins the `together` of a case whose patient id is gone: a study is one person's."""


@dataclass
class Series:
    header: DicomHeader
    """That of its first file. An export has too many to keep them all."""
    files: list[str] = field(default_factory=list)
    placed: int = 0
    """How many of them have a position in the patient."""

    @property
    def is_stack(self) -> bool:
        """Whether its files are one volume. Otherwise each is an image of its own."""
        return self.placed > 1 and self.is_volume

    @property
    def is_volume(self) -> bool:
        """As a stack of files, or as the frames of an enhanced file."""
        is_sectional = self.header.modality not in ("CR", "DX", "MG", "US")
        return is_sectional and self.placed * self.header.frames > 1


class Export:
    """Every series below a site's folder, however the PACS arranged the files."""

    def __init__(self, site: Path, listing: Listing) -> None:
        self._by_key: dict[tuple[str, str], list[Series]] = defaultdict(list)
        # A row may name one slice by its UID, so slices with a UID each are not joined here.
        for series in _by_uid(site, site_files(site), listing):
            for key in ("series_uid", "study_uid", "accession"):
                value = getattr(series.header, key).casefold()
                for spelling in {value, value.lstrip("0")}:
                    self._by_key[key, spelling].append(series)

    def series_of(self, keys: Mapping[str, str]) -> list[Series]:
        """By the first of `keys`, even if a spreadsheet dropped its leading zeros.

        Raises ValueError if they belong to several patients.
        """
        key, value = next(iter(keys.items()))
        found = self._by_key.get((key, value.casefold()), [])
        found = [series for series in found if getattr(series.header, key) == value] or found
        if len({series.header.patient_id for series in found}) > 1:
            raise ValueError(f"'{value}' belongs to several patients. Give the study UID.")
        return found


def find_series(site: Path, files: Iterable[str], listing: Listing) -> list[Series]:
    """Files that are no DICOM image are passed over. Damaged ones go into `listing`."""
    found, lone = [], defaultdict(list)
    for series in _by_uid(site, files, listing):
        found.append(series)
        if len(series.files) == 1:
            lone[folder_of(series.files[0])].append(series)
    for members in lone.values():
        firsts: dict[str, Series] = {}
        for key, series in zip(series_keys([s.header for s in members]), members, strict=True):
            if (first := firsts.setdefault(key, series)) is not series:
                first.files.append(series.files.pop())
                first.placed += series.placed
    return [series for series in found if series.files]


def _by_uid(site: Path, files: Iterable[str], listing: Listing) -> list[Series]:
    found: dict[str, Series] = {}
    for file in filter(may_be_dicom, files):
        try:
            header = read_header(site / file)
        except InputError as error:
            listing.unreadable.append(str(error))
            continue
        if header:
            series = found.setdefault(header.series_uid or folder_of(file), Series(header))
            series.files.append(file)
            series.placed += header.is_placed
        elif without_suffix(file) != file and detect_format(site / file) is None:
            listing.unreadable.append(f"{site / file} is damaged, or is not DICOM. Replace it.")
    return list(found.values())


def pick_series(found: list[Series], case: Case, spec: SiteSpec, listing: Listing) -> list[Case]:
    """`case` for each image or volume that passes the site's filter. Raises ValueError."""
    found = [found[place] for place in best_series([s.header for s in found], spec.series)]
    # A filter may admit several views of a study, but which volume is meant must be certain.
    if len(found) > 1 and (not spec.series or any(series.is_volume for series in found)):
        names = (f"{s.header.series_number} '{s.header.series_description}'" for s in found)
        raise ValueError(
            f"there are {len(found)} series to choose from: {first_few(names)}. Pick one by its "
            f'number or description with series = "..." under [sites.{spec.name}] in '
            "federation.toml, or give each row a series UID."
        )
    listing.descriptions.update(s.header.series_description for s in found if s.is_volume)
    return [with_tags(each, series.header) for series in found for each in _cases(series, case)]


def doubt_series(spec: SiteSpec, listing: Listing) -> None:
    """A number or part of a description can pick T1 in one study and T2 in the next."""
    if len({name.casefold() for name in listing.descriptions}) > 1:
        names = (f"'{name}' ({count})" for name, count in listing.descriptions.most_common())
        listing.warnings.append(
            f"The volumes of {spec.name} come from series of several descriptions: "
            f'{first_few(names)}. If they are not one kind of scan, choose with series = "..." '
            f"under [sites.{spec.name}] in federation.toml, or give each row a series UID."
        )


def tagged(site: Path, case: Case) -> Case:
    """`case` with what its file or folder says of patient and date, if that is DICOM."""
    path = site / case.file
    with suppress(InputError, OSError):  # Decoding reports it.
        for file in (path / name for name in site_files(path)) if path.is_dir() else [path]:
            if header := read_header(file):
                return with_tags(case, header)
    return case


def with_tags(case: Case, header: DicomHeader) -> Case:
    day = header.study_date if header.study_date and is_plausible(header.study_date) else None
    case = replace(case, acquired=case.acquired or day)
    if case.patient_id:
        return case
    return replace(
        case,
        patient_id=patient_id(header.patient_id) or patient_id(header.patient_name.strip("^")),
        together=case.together or (header.study_uid and STUDY_AS_PATIENT + header.study_uid),
    )


def _cases(series: Series, case: Case) -> list[Case]:
    if not series.is_stack:
        return [replace(case, file=file) for file in series.files]
    name = f"{folder_of(series.files[0])}/series {series.header.series_uid}".removeprefix("./")
    return [replace(case, file=name, parts=tuple(series.files))]
