"""When each of a site's cases came and went, and so which of them each of its turns teaches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from typing import NamedTuple

from pydantic import BaseModel

from fedsim.fingerprints import fingerprint
from fedsim.protocol import News
from fedsim.settings.sections import Period
from sites.catalogue.case import Case, Split

_MONTHS = {"year": 12, "quarter": 3, "month": 1}


def hashed(case: Case) -> str:
    """Stands for a case's patient where the id itself need not be kept."""
    return fingerprint(case.patient)[:24]


class Cut(BaseModel, frozen=True):
    """Where a batch ends: with a period, or with an update."""

    number: int
    period: date | None = None
    replaces: list[int] = []
    counted_in: str | None = None
    """With noise: the run in which the site paid for counting its patients."""


class Former(BaseModel, frozen=True):
    """A case that has left the list or was corrected. It may still bear on the model."""

    patient: str
    """`hashed`."""
    digest: str
    split: Split
    batch: int


class History(BaseModel, frozen=True):
    """Cases go by their files."""

    cuts: list[Cut] = []
    """Empty if the site has one batch."""
    arrived: dict[str, int] = {}
    """The batch with which a case came, if not the first."""
    gone: dict[str, int] = {}
    """The first batch without a training case. It stays listed, as the model has learnt from it."""
    former: list[Former] = []
    news: News | None = None
    erased: list[int] = []
    """As in `Holdings`."""
    barred: list[str] = []
    """The hashed ids of those patients."""
    fingerprints: list[str] = []
    """Those that the list of cases had before."""

    def batch_of(self, case: Case) -> int:
        return self.arrived.get(case.file, 1)

    def following(self, files: Mapping[str, str]) -> "History":
        """Of only these files, each under its new name."""
        arrived, gone = (
            {files[file]: batch for file, batch in each.items() if file in files}
            for each in (self.arrived, self.gone)
        )
        return self.model_copy(update={"arrived": arrived, "gone": gone})


class Lesson(NamedTuple):
    cut: Cut
    cases: list[Case]
    classes: list[str]


Choose = Callable[[list[Case], Sequence[Lesson]], tuple[list[Case], list[str]]]
"""Of the cases on offer, after the lessons so far: those that may be taught, and their classes."""


def lessons(training: Sequence[Case], history: History, choose: Choose) -> Iterator[Lesson]:
    """Cases that are too few for a batch wait for the next."""
    waiting, done = set[str](), list[Lesson]()
    for cut in history.cuts:
        waiting |= {case.file for case in training if history.batch_of(case) == cut.number}
        again = {c.file for each in done if each.cut.number in cut.replaces for c in each.cases}
        offered = [
            case
            for case in training
            if (case.file in waiting or case.file in again)
            and history.gone.get(case.file, cut.number + 1) > cut.number
        ]
        cases, classes = choose(offered, done)
        if cases:
            waiting = (waiting | again) - {case.file for case in cases}
            done.append(Lesson(cut, cases, classes))
            yield done[-1]


def standing(taught: Sequence[Lesson]) -> list[Lesson]:
    """Without those that a later one has replaced."""
    replaced = {number for each in taught for number in each.cut.replaces}
    return [each for each in taught if each.cut.number not in replaced]


def cut_by_period(
    history: History, dates: Mapping[str, date], period: Period, *, adds_up: bool
) -> History:
    """With a further batch for each period in which any of these files was acquired."""
    months, cuts = _MONTHS[period], list(history.cuts)
    starts = {
        file: date(day.year, (day.month - 1) // months * months + 1, 1)
        for file, day in dates.items()
    }
    numbers = {}
    for start in sorted({*starts.values()}):
        cuts.append(next_cut(cuts, adds_up=adds_up).model_copy(update={"period": start}))
        numbers[start] = cuts[-1].number
    arrived = history.arrived | {file: numbers[start] for file, start in starts.items()}
    return history.model_copy(update={"cuts": cuts, "arrived": arrived})


def next_cut(cuts: Sequence[Cut], *, adds_up: bool) -> Cut:
    """For a method whose batches do not add up, each teaches all that the site still has."""
    numbers = [cut.number for cut in cuts]
    return Cut(number=1 + max(numbers, default=0), replaces=[] if adds_up else numbers)
