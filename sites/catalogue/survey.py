"""List a site's cases from its table or its class folders, with all that is wrong on the way."""

from fedsim.errors import InputError
from fedsim.settings.sections import Settings
from fedsim.tasks import DEFAULT_TASK, TASKS
from sites.catalogue.case import Case, Listing
from sites.catalogue.folders import list_folders
from sites.catalogue.pacs import doubt_series
from sites.catalogue.patients import find_patients
from sites.catalogue.spec import SiteSpec
from sites.catalogue.studies.joining import join_cases
from sites.catalogue.studies.subgroups import add_tags
from sites.catalogue.tables.cases import list_table
from sites.errors import DataError

_LONGEST_LABEL = 200


def survey(
    spec: SiteSpec,
    task: str = DEFAULT_TASK.name,
    subgroups: tuple[str, ...] = (),
    *,
    region: str | None = None,
    by_case: bool = False,
) -> Listing:
    """Cases are in order of file name, so that the order of a table's rows never matters."""
    listing = Listing(TASKS[task], subgroups, region, by_case)
    try:
        table, _ = list_table(spec, listing)
        if not (table or listing.task.has_one_class):
            raise DataError(
                f"{spec.path} has no table, and {task} needs one. Add a labels.csv with the "
                f"columns file and {listing.task.column}."
            )
        if not table and region:
            raise DataError(
                f"{spec.path} has no table, and region.by needs one. Add a labels.csv with the "
                f"columns file, label and {region}."
            )
        if not table:
            list_folders(spec, listing)
        add_tags(spec, listing)
    except DataError as error:
        listing.problems += error.problems
    except InputError as error:
        listing.problems.append(str(error))
    except OSError as error:
        listing.problems.append(
            f"Cannot read {error.filename}: {error.strerror}. Check the path and permissions."
        )
    doubt_series(spec, listing)
    listing.cases.sort(key=lambda case: case.file)
    find_patients(spec, listing)
    if by_case and listing.cases:
        join_cases(spec, listing)
    listing.problems += [
        f"{spec.path}: the label {label[:40]!r} is too long or holds control characters. "
        "Rename the class."
        for label in sorted(listing.classes())
        if len(label) > _LONGEST_LABEL or not label.isprintable()
    ]
    if not (listing.cases or listing.problems):
        series = f" of the series '{spec.series}'" if spec.series else ""
        listing.problems.append(f"{spec.path} has no labelled image{series}. Check its folders.")
    return listing


def survey_for(spec: SiteSpec, settings: Settings, subgroups: tuple[str, ...] = ()) -> Listing:
    """As a run with these settings lists them."""
    region, by_case = settings.region.by, settings.by_case
    return survey(spec, settings.task, subgroups, region=region, by_case=by_case)


def survey_of_patients(spec: SiteSpec, task: str) -> Listing:
    """For what must reach all of a patient's images, whichever settings a run will have.

    A row without a patient gets that of its `case_id`, where the table's cases can be joined.
    """
    joined = survey(spec, task, by_case=True)
    return survey(spec, task) if joined.problems else joined


def list_cases(spec: SiteSpec) -> list[Case]:
    """The site's cases in order of file name. At a site with only masks, labels are blank."""
    listing = survey(spec)
    if problems := listing.problems + listing.unreadable:
        raise DataError(problems)
    return listing.cases
