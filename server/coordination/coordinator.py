"""Drive a run from wherever its journal stands: describe the sites, then go through the stages.

Every step reads what it needs from the journal, so a resumed run takes the very same path.
"""

from dataclasses import replace

from fedsim import protocol
from fedsim.admission import check_federation
from fedsim.errors import first_few
from fedsim.methods.registry import build_method
from fedsim.methods.resolving import resolve_settings
from fedsim.settings.sections import Settings
from server.coordination import checks
from server.coordination.stages import Stages
from server.errors import AbsentError, failure_error
from server.planning.options import Options
from server.planning.plan import Plan
from server.planning.schedules import Roster, order_sites
from server.progress import Listener
from server.store import tables
from server.store.journal import Journal
from server.transport.messenger import Messenger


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
    request = protocol.Describe(
        run=run.id,
        parent=run.parent,
        settings=run.settings,
        data=data,
        trained=sorted(_trained(run, plan, settings)),
    )
    listener.working("Checking the sites' images")
    sites = messenger.discover(
        request, roster.sites, lambda site: listener.working(f"Checked the images of {site}")
    )
    new = {name: site for name, site in sites.items() if name not in plan.sites}
    trimmed = {name: site for name, site in sites.items() if site.data != data.get(name, site.data)}
    if new or trimmed:
        given = () if run.sites else Options.model_validate(run.options).given
        ordered = roster.ordered or bool(run.sites)
        everyone = plan.sites | sites
        check_federation(everyone, settings, ordered=ordered, given=given, members=plan.sites)
    checks.check_software(sites)
    checks.check_unchanged(plan.sites, sites)
    _record_trimmed(journal, run, trimmed, listener)
    if not new:
        return
    checks.check_software(plan.sites | sites)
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


def _record_trimmed(
    journal: Journal, run: tables.Run, sites: checks.Descriptions, listener: Listener
) -> None:
    """A run that comes from another begins without the cases that a site has since removed."""
    for row in (row for row in run.sites if row.name in sites):
        if run.metrics or not run.parent:
            raise failure_error([protocol.Failure(site=row.name, code="data_changed")])
        site = sites[row.name]
        with journal.workspace.writing() as session:
            session.merge(replace(row, description=site.model_dump(mode="json")))
        gone = sum(row.description["splits"].values()) - sum(site.splits.values())
        listener.note(f"Left out: {gone} of the cases at {row.name}, which it no longer lists.")


def _trained(run: tables.Run, plan: Plan, settings: Settings) -> set[str]:
    """The sites that have done all their rounds."""
    if not plan.sites:
        return set()
    rounds = build_method(settings, next(iter(plan.sites.values())).software.shape).rounds
    return {row.site for row in run.rounds if row.number >= rounds}


def _leave_out(journal: Journal, error: AbsentError) -> None:
    """Record that sites are asked nothing more, or raise if the run may not go on without them.

    A site that has finished its stage, or under `joint` any round, stays in the model.
    """
    run = journal.load()
    settings, plan = resolve_settings(run.settings), Plan.of(run)
    left = set(plan.present(run.federation["sites"])) - set(error.sites)
    if settings.absence.policy == "stop" or not left:
        raise error
    taught = {row.site for row in run.rounds} if plan.joint else _trained(run, plan, settings)
    for stage in {row.stage for row in run.rounds if row.site in set(error.sites) - taught}:
        journal.forget_rounds(stage)
    stage = 1 + len({row.stage for row in run.metrics})
    journal.commit(
        tables.Gap(run_id=run.id, site=site, stage=stage, taught=site in taught)
        for site in error.sites
    )
