"""Make a run's list of turns. Whatever comes after reads that list, not the schedule's name."""

from collections.abc import Mapping
from datetime import date

from pydantic import BaseModel

from fedsim.errors import InputError, first_few
from fedsim.fingerprints import derive_seed
from fedsim.protocol import Holdings
from fedsim.settings.sections import Schedule, Settings
from server.planning.plan import turn_rows
from server.store.tables import Batch, Run, Turn


class Roster(BaseModel):
    """What the server is told of a federation before it has heard from any site."""

    name: str
    sites: list[str]
    """As listed."""
    ordered: bool
    """Whether the list was given as `order`, which overrules dates."""
    synthetic: bool


def schedule_turns(
    run: Run, settings: Settings, roster: Roster, sites: Mapping[str, Holdings]
) -> list[Turn | Batch]:
    """For `sites`, which have none yet. If others have, they come last whatever their dates.

    Under a period the batches of all go by the calendar, and within one period by that order.
    """
    order, joint = list(sites), settings.schedule == "joint"
    if not run.turns:
        dates = {name: site.joined for name, site in sites.items()}
        order = order_sites(settings.schedule, roster, dates, settings.seed)
        shift = settings.rotation % len(order)
        order = order[shift:] + order[:shift]
    first = 1 + max((turn.stage for turn in run.turns), default=0)
    batches = [(name, batch) for name in order for batch in sites[name].lessons]
    batches.sort(key=lambda turn: turn[1].period or date.min)
    return [
        row
        for stage, (name, batch) in enumerate(batches, start=first)
        for row in turn_rows(
            Turn(run_id=run.id, stage=first if joint else stage, site=name, joint=joint), batch
        )
    ]


def order_sites(
    schedule: Schedule, roster: Roster, joined: Mapping[str, date | None], seed: int
) -> list[str]:
    """Sites of one date go by name. `reverse` turns round the chronology, or else the list."""
    if schedule in ("listed", "joint"):
        return roster.sites
    if schedule == "shuffled":
        return sorted(roster.sites, key=lambda site: derive_seed(seed, "schedule", site))
    undated = [site for site in roster.sites if joined[site] is None]
    if not (roster.ordered or undated):
        order = sorted(roster.sites, key=lambda site: (joined[site], site))
    elif roster.ordered or schedule == "reverse" or len(roster.sites) == 1:
        order = roster.sites
    else:
        raise InputError(
            f"A chronological schedule needs a date for every site, and there is none for "
            f"{first_few(undated)}. In federation.toml give 'order = [...]' or a 'joined' date for "
            "each site; or add an 'acquired' column to the tables; or use --schedule listed."
        )
    return order[::-1] if schedule == "reverse" else order
