"""Cut a site's cases into batches by the dates on which they were acquired."""

from collections.abc import Sequence
from datetime import date

from fedsim.errors import first_few
from fedsim.methods.registry import running_type
from fedsim.settings.sections import PERIOD, Settings
from sites.cases.history import History, cut_by_period
from sites.catalogue.case import Case
from sites.gate.examination import Examination, Problem


def undated(site: Examination, settings: Settings) -> list[Problem]:
    """Why a site's cases cannot be put on the calendar. If none has a date, `joined` serves."""
    if not settings.period:
        return []
    spec, blank = site.spec, [case.file for case in site.cases if not case.acquired]
    if blank and not (spec.joined and len(blank) == len(site.cases)):
        whole = " Or give the whole site a 'joined' date." * (len(blank) == len(site.cases))
        text = (
            f"{PERIOD} needs the date of every case, and {spec.name} has none for "
            f"{first_few(blank)}. Give them in the column 'acquired'.{whole}"
        )
    elif site.listing.earliest_at_most and settings.period != "year":
        text = (
            f"The dates at {spec.name} leave open which is the day and which the month. Put "
            f'date_order = "dmy" or "mdy" under [sites.{spec.name}] in federation.toml.'
        )
    else:
        return []
    return [Problem("dates", text, stops=True)]


def on_calendar(
    history: History, cases: Sequence[Case], joined: date | None, settings: Settings
) -> History:
    """With these cases in further batches, if the run has a period."""
    if not settings.period:
        return history
    dates = {case.file: case.acquired or joined or date.min for case in cases}
    return cut_by_period(history, dates, settings.period, adds_up=running_type(settings).adds_up)
