"""Hold a guarded run against the sites' offers, while none of them has spent anything on it."""

from collections.abc import Iterator, Mapping
from datetime import date

from fedsim.admission import check_federation
from fedsim.errors import InputError, first_few
from fedsim.protocol import UNLISTED, Description, Offer
from fedsim.settings.sections import Settings
from server.planning.change import change_of
from server.planning.options import Options
from server.planning.plan import Plan
from server.planning.schedules import Roster, order_sites
from server.store.tables import Run


def check_offers(run: Run, settings: Settings, roster: Roster, offers: Mapping[str, Offer]) -> None:
    """Raise all that the sites' descriptions would, which cost them a part of their budget."""
    members = Plan.of(run).sites
    if run.change and change_of(run).action == "score" and settings.privacy.epsilon is not None:
        check_federation(offers, settings, members=members)
    if offers.keys() <= members.keys():
        return
    # An offer names only the kinds of file that are common, and a setting may be for a rare one.
    given = () if members else Options.model_validate(run.options).given
    given = [key for key in given if not key.startswith("image.")]
    check_federation(offers, settings, given=given, members=members)
    if not members:
        dates = {name: date.min if offer.dated else None for name, offer in offers.items()}
        order_sites(settings.schedule, roster, dates, settings.seed)


def check_listed(sites: Mapping[str, Description]) -> None:
    """Stop before any training, once the sites' counts show that the list of classes misfits."""
    unlisted = {name: site.left_out.get(UNLISTED, 0) for name, site in sites.items()}
    if many := [n for n, site in sites.items() if 3 * unlisted[n] > sum(site.splits.values())]:
        raise InputError(
            f"Over a quarter of the cases at {first_few(many)} have a class that privacy.classes "
            "lacks. The site's own log names it. No site has spent anything on training. Correct "
            "the list and start a new run; or, if the list is as you want it, resume this one."
        )


def spending(settings: Settings, offers: Mapping[str, Offer]) -> Iterator[str]:
    """What a run is about to take from the budgets of these sites."""
    by_rest: dict[tuple[float, float | None], list[str]] = {}
    for name, offer in offers.items():
        if offer.budget_left is not None:
            by_rest.setdefault((offer.budget_left, offer.budget_after), []).append(name)
    for (left, after), sites in by_rest.items():
        rest = f"Another could then have {after:g}." if after else "No other run will fit there."
        yield (
            f"This run spends epsilon {settings.privacy.epsilon:g} at {first_few(sites, 10)}, "
            f"where {left:g} is left. {rest}"
        )
