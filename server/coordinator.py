"""Drive a run from wherever its journal stands: describe the sites, then go through the stages.

Every step reads what it needs from the journal, so a resumed run takes the very same path.
"""

from fedsim import protocol
from fedsim.errors import first_few
from fedsim.methods import build_method
from fedsim.overrides import resolve_settings
from server import checks
from server.errors import AbsentError
from server.messenger import Messenger
from server.plan import Plan
from server.progress import Listener
from server.schedules import Roster, order_sites
from server.stages import Stages
from server.store import tables
from server.store.journal import Journal


def coordinate(journal: Journal, messenger: Messenger, listener: Listener) -> None:
    while True:
        try:
            _describe(journal, messenger, listener)
            Stages(journal, messenger, listener).run()
        except AbsentError as error:
            _leave_out(journal, error)
            listener.note(f"The run goes on without {first_few(error.sites)}, which stayed away.")
        else:
            return


def _describe(journal: Journal, messenger: Messenger, listener: Listener) -> None:
    """Hear from every site, and put those in order that have no place yet."""
    run = journal.load()
    settings, roster = resolve_settings(run.settings), Roster.model_validate(run.federation)
    plan = Plan.of(run)
    roster = roster.model_copy(update={"sites": plan.present(roster.sites)})
    data = {name: site.data for name, site in plan.sites.items()}
    request = protocol.Describe(run=run.id, parent=run.parent, settings=run.settings, data=data)
    listener.working("Checking the sites' images")
    sites = messenger.discover(
        request, roster.sites, lambda site: listener.working(f"Checked the images of {site}")
    )
    checks.check_software(sites)
    checks.check_unchanged(plan.sites, sites)
    if not (new := {name: site for name, site in sites.items() if name not in plan.sites}):
        return
    checks.check_software(plan.sites | sites)
    checks.check_federation(plan.sites | sites, settings)
    order = list(new)
    if not run.sites:
        joined = {name: site.joined for name, site in sites.items()}
        order = order_sites(settings.schedule, roster, joined, settings.seed)
        shift = settings.rotation % len(order)
        order = order[shift:] + order[:shift]
    journal.commit(
        tables.Site(
            run_id=run.id, name=name, position=place, description=new[name].model_dump(mode="json")
        )
        for place, name in enumerate(order, start=1 + len(run.sites))
    )


def _leave_out(journal: Journal, error: AbsentError) -> None:
    """Record that sites are asked nothing more, or raise if the run may not go on without them.

    A site that has finished its stage, or under `joint` any round, stays in the model.
    """
    run = journal.load()
    settings, plan = resolve_settings(run.settings), Plan.of(run)
    left = set(plan.present(run.federation["sites"])) - set(error.sites)
    if settings.absence.policy == "stop" or not left:
        raise error
    rounds = 1
    if plan.sites and not plan.joint:
        rounds = build_method(settings, next(iter(plan.sites.values())).software.shape).rounds
    taught = {row.site for row in run.rounds if row.number >= rounds}
    for stage in {row.stage for row in run.rounds if row.site in set(error.sites) - taught}:
        journal.forget_rounds(stage)
    stage = 1 + len({row.stage for row in run.metrics})
    journal.commit(
        tables.Gap(run_id=run.id, site=site, stage=stage, taught=site in taught)
        for site in error.sites
    )
