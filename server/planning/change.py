"""How a run differs from its parent: by a site, a batch, a patient or its scoring."""

from collections.abc import Collection, Mapping
from itertools import takewhile
from typing import Self

from pydantic import BaseModel

from fedsim.protocol import Action, News, Reviewed
from server.store.tables import Run

Traces = dict[str, list[str]]
"""For each site that has withdrawn, the sites whose stages still inherit from it."""


class Review(BaseModel, frozen=True):
    """An update's model beside the one before it, on each site's validation cases."""

    margin: float
    worse: list[str]
    sites: dict[str, Reviewed | None]
    """None where too few patients can tell."""

    @classmethod
    def of(cls, replies: Mapping[str, Reviewed], margin: float) -> Self:
        """With noise, a loss counts only if noise would seldom put it so far past the margin."""
        losses = {
            name: each.before - each.after - 2 * each.deviation
            for name, each in replies.items()
            if each.before is not None and each.after is not None
        }
        worse = [name for name, loss in losses.items() if round(loss, 9) > margin]
        sites = {name: each if name in losses else None for name, each in replies.items()}
        return cls(margin=margin, worse=worse, sites=sites)


class Change(BaseModel, frozen=True):
    action: Action
    site: str = ""
    """Blank unless it is about one site."""
    trained: list[str] = []
    """The sites that train in this run. The other stages are the parent's."""
    traces: Traces = {}
    news: dict[str, News] = {}
    """What an update found, at the sites that send exact counts."""
    erased: list[str] = []
    """The sites whose erasures this run carries out."""
    margin: float | None = None
    """Of an update: how much of its score a site may lose."""
    review: Review | None = None


def change_of(run: Run) -> Change:
    """Of a run that has a parent."""
    return Change.model_validate(run.change)


def joining(site: str, traces: Traces) -> Change:
    """A newcomer inherits from every earlier site, and so from all that they inherited."""
    passed_on = {gone: [*heirs, site] for gone, heirs in traces.items()}
    return Change(action="join", site=site, trained=[site], traces=passed_on)


def renewing(change: Change, sites: list[str], kept: Collection[str]) -> Change:
    """With `sites` training again too. `kept` are those that keep any turn as it was."""
    traces = {gone: names for gone, names in change.traces.items() if {*names} & {*kept}}
    trained = list(dict.fromkeys([*sites, *change.trained]))
    return change.model_copy(update={"trained": trained, "traces": traces})


def before(site: str, turns: list[str], traces: Traces) -> list[str]:
    """The turns before any that inherited from `site`, now or when it was a member before."""
    return list(takewhile(lambda name: name not in {site, *traces.get(site, [])}, turns))


def heirs_of(site: str, turns: list[str], traces: Traces) -> list[str]:
    """The other sites that have a turn after those."""
    later = turns[len(before(site, turns, traces)) :]
    return [name for name in dict.fromkeys(later) if name != site]


def withdrawing(
    site: str, heirs: list[str], traces: Traces, *, retrain: bool, kept: Collection[str] = ()
) -> Change:
    """`kept` are the sites that keep a turn as it was, even if they do a later one again."""
    trained = heirs if retrain else []
    left = {gone: [name for name in names if name != site] for gone, names in traces.items()}
    left[site], renewed = [] if retrain else heirs, {*trained} - {*kept}
    # A trace lasts while any stage that bears it is kept, as later stages inherit it anew.
    lasting = {gone: names for gone, names in left.items() if {*names} - renewed}
    return Change(action="withdraw", site=site, trained=trained, traces=lasting)
