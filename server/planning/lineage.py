"""How a run differs from its parent: a site has joined, or has withdrawn."""

from collections.abc import Collection, Mapping
from itertools import takewhile
from typing import Any, Literal

from pydantic import BaseModel

Traces = dict[str, list[str]]
"""For each site that has withdrawn, the sites whose stages still inherit from it."""


class Change(BaseModel, frozen=True):
    action: Literal["join", "withdraw"]
    site: str
    trained: list[str]
    """The sites that train in this run. The other stages are the parent's."""
    traces: Traces


def origin(report: Mapping[str, Any]) -> list[str]:
    """Sentences on where a report's run comes from, if it has a parent."""
    if not report["change"]:
        return []
    change, start = Change.model_validate(report["change"]), f"This is run {report['parent']}"
    if change.action == "join":
        others = ", ".join(name for name in change.trained if name != change.site)
        rest = f"Trained again: {others}." if others else "No other site trained."
        first = f"{start} with {change.site} added. {rest}"
    elif change.trained:
        first = f"{start} without {change.site}. Trained again: {', '.join(change.trained)}."
    else:
        first = f"{start} without {change.site}. No site trained."
    return [first] + [
        f"{gone} has withdrawn, but what was learnt at {', '.join(heirs)} inherited from it."
        for gone, heirs in change.traces.items()
        if gone not in report["order"]
    ]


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
