"""The ServerApp of both runtimes. It drives a run from wherever its journal stands.

Every step reads what it needs from the journal, so a resumed run takes the very same path.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedsim import protocol
from fedsim.admission import check_federation
from fedsim.errors import InputError, RunError, first_few
from fedsim.methods.registry import build_method
from fedsim.settings.sections import Settings
from server.coordination.consent import check_listed, check_offers, spending
from server.coordination.revising import Revision, differs
from server.coordination.stages import Stages, lost_stages
from server.coordination.tallying.sums import SecureSums
from server.errors import AbsentError, failure_error
from server.planning.change import change_of
from server.planning.lineage import news_text
from server.planning.options import Options
from server.planning.plan import Plan, rows_of
from server.planning.schedules import Roster, schedule_turns
from server.progress import Listener
from server.store import Journal, Workspace, tables
from server.transport.messenger import Messenger

Descriptions = Mapping[str, protocol.Description]

_SOFTWARE = {
    "version": "version of fedsim",
    "weights": "set of backbone weights",
    "preprocessing": "preprocessing",
    "shape": "backbone",
    "clip": "CLIP model",
    "method": "method file",
}


def server_app(
    workspace: Workspace,
    run_id: str,
    settings: Settings,
    listener: Listener,
    check: Callable[[], None] = lambda: None,
    *,
    vault: Path | None = None,
    chronology: Sequence[str] = (),
) -> ServerApp:
    """`check` is called while sites are waited for, and may raise to end the run.

    `vault` is the journal's. `chronology` has the sites by their real dates, which they do not
    send, and which only a simulation knows.
    """
    app = ServerApp()

    @app.main()
    def main(grid: Grid, _context: Context) -> None:
        journal = Journal(workspace, run_id, vault)

        def stated(site: str, statement: protocol.Statement) -> None:
            journal.revise(
                tables.Ledger(run_id=run_id, site=site, statement=statement.model_dump())
            )

        messenger = Messenger(grid, settings.absence.deadline, listener.note, check, stated)
        _Coordinator(journal, settings, messenger, listener, chronology).run()

    return app


@dataclass(frozen=True)
class _Coordinator:
    journal: Journal
    settings: Settings
    messenger: Messenger
    listener: Listener
    chronology: Sequence[str]

    def run(self) -> None:
        while True:
            try:
                sums = SecureSums(self.messenger, self._describe(), self._note_opening)
                Stages(self.journal, self.settings, sums, self.listener).run()
            except AbsentError as error:
                self._leave_out(error)
            else:
                return

    def _describe(self) -> dict[str, str]:
        """Hear from every site, and give turns to those that have none yet.

        Returns their keys for secure sums, in a guarded run.
        """
        run, settings, listener = self.journal.load(), self.settings, self.listener
        plan = Plan.of(run)
        roster = Roster(**run.federation | {"sites": plan.present(run.federation["sites"])})
        asked = roster.sites
        if dated := plan.present(list(self.chronology)):
            roster = roster.model_copy(update={"sites": dated, "ordered": True})
        data = {name: site.data for name, site in plan.sites.items()}
        request = opening(self.journal, settings)
        listener.working("Checking the sites' images")
        offers = self._offers(run, roster, request) if settings.privacy.guarded else {}
        heard = (lambda _site: None) if offers else self._heard
        sites = self.messenger.discover(request, asked, heard, protocol.Description)
        new = {name: site for name, site in sites.items() if name not in data}
        # Subgroups are no part of `data`, and a run that scores again has others.
        rescored = request.action == "score" and not run.metrics
        revised = {
            n: s for n, s in sites.items() if n in data and (rescored or differs(plan.sites[n], s))
        }
        everyone = plan.sites | sites
        if (new or revised) and settings.privacy.epsilon is None:
            given = () if run.sites or offers else Options.model_validate(run.options).given
            ordered = roster.ordered or bool(run.sites)
            members = plan.sites.keys() - {n for n in revised if rescored or n in request.renew}
            check_federation(
                everyone,
                settings,
                ordered=ordered,
                given=given,
                members=members,
                begun=bool(run.sites),
            )
        _check_software(sites)
        _check_unchanged(plan.sites, sites)
        if plan.sites:
            self._revise(run, plan, revised)
        if new:
            run = self.journal.load()
            _check_software(everyone)
            turns = schedule_turns(run, settings, roster, new)
            self.journal.commit(rows_of(turns, new, known=len(run.sites)))
            check_listed({} if run.parent else new)
        return {name: offer.sum_key for name, offer in offers.items()}

    def _offers(
        self, run: tables.Run, roster: Roster, request: protocol.Describe
    ) -> dict[str, protocol.Offer]:
        consent, members = protocol.Consent(**dict(request)), Plan.of(run).sites
        offers = self.messenger.discover(consent, roster.sites, self._heard, protocol.Offer)
        check_offers(run, self.settings, roster, offers)
        new = {name: offer for name, offer in offers.items() if name not in members}
        _check_software({**members, **offers} if new else offers)
        for sentence in spending(self.settings, new):
            self.listener.note(sentence)
        return offers

    def _note_opening(self, sites: list[str]) -> None:
        run = self.journal.load()
        opened = {"step": [run.id, run.steps], "sites": sites}
        self.journal.workspace.update(run.id, federation=run.federation | {"opening": opened})

    def _heard(self, site: str) -> None:
        self.listener.working(f"Checked the images of {site}")

    def _revise(self, run: tables.Run, plan: Plan, sites: Descriptions) -> None:
        """A run that has no parent keeps its cases, unless a patient must be erased."""
        for name, site in sites.items():
            old = plan.sites[name]
            if not run.parent and site.erased == old.erased:
                raise failure_error([protocol.Failure(site=name, code="data_changed")])
            gone = sum(old.splits.values()) - sum(site.splits.values())
            if site.news and any(dict(site.news).values()):
                self.listener.note(f"{name}: {news_text(site.news)}")
            elif gone > 0 and site.erased == old.erased:
                self.listener.note(
                    f"Left out: {gone} of the cases at {name}, which it no longer lists."
                )
        method = build_method(self.settings, next(iter(plan.sites.values())).software.shape)
        finished = _finished(self.journal, self.settings)
        if (revision := Revision(self.journal, self.settings, method, sites, finished)).is_due:
            revision.carry_out()

    def _leave_out(self, error: AbsentError) -> None:
        """Record that sites are asked nothing more, or raise if the run may not go on without them.

        A turn that is finished stays in the model, and so does any round of a joint one.
        """
        run = self.journal.load()
        plan = Plan.of(run)
        left = set(plan.present(run.federation["sites"])) - set(error.sites)
        if self.settings.absence.policy == "stop" or not left:
            raise error
        opened = run.federation.get("opening", {})
        if opened.get("step") == [run.id, run.steps] and {*opened["sites"]} & {*error.sites}:
            raise RunError(
                f"{first_few(error.sites)} left during a step whose secure sum was being opened. "
                "A repeat with fewer sites could show the missing part. Start the node, and resume."
            )
        begun = {(row.site, row.stage) for row in run.rounds if row.site in error.sites}
        kept = begun if plan.joint else _finished(self.journal, self.settings)
        for _, stage in begun - kept:
            self.journal.forget_rounds(stage)
        stage, taught = 1 + len({row.stage for row in run.metrics}), {site for site, _ in kept}
        self.journal.commit(
            tables.Gap(run_id=run.id, site=site, stage=stage, taught=site in taught)
            for site in error.sites
        )
        self.listener.note(f"The run goes on without {first_few(error.sites)}, which stayed away.")


def opening(journal: Journal, settings: Settings) -> protocol.Describe:
    """The request with which a run begins, or is taken up again."""
    run, trained = journal.load(), dict[str, int]()
    plan, finished, behind = Plan.of(run), _finished(journal, settings), set[str]()
    for stage, site in plan.every_turn:
        behind |= set() if (site, stage) in finished else {site}
        if site not in behind:
            trained[site] = plan.batch(stage, site).number
    change = change_of(run) if run.change else None
    updates = change and change.action == "update"
    return protocol.Describe(
        run=run.id,
        parent=run.parent,
        origin=run.origin,
        settings=run.settings,
        data={name: site.data for name, site in plan.sites.items()},
        trained=trained,
        action=change.action if change else None,
        renew=[name for name in plan.sites if change and updates and change.site in ("", name)],
    )


def _finished(journal: Journal, settings: Settings) -> set[tuple[str, int]]:
    """The site and the stage of each turn that has had all its rounds."""
    if not (plan := Plan.of(run := journal.load())).sites:
        return set()
    rounds = build_method(settings, next(iter(plan.sites.values())).software.shape).rounds
    lost = lost_stages(journal, plan)
    return {(r.site, r.stage) for r in run.rounds if r.number >= rounds and r.stage not in lost}


def _check_software(sites: Descriptions) -> None:
    """Refuse sites whose tensors would not mean the same."""
    for field, words in _SOFTWARE.items():
        values = {name: getattr(site.software, field) for name, site in sites.items()}
        usual = Counter(values.values()).most_common(1)[0][0]
        if odd := [name for name, value in values.items() if value != usual]:
            raise InputError(
                f"There is another {words} at {first_few(odd)} than at the other sites. "
                "Install the same everywhere."
            )


def _check_unchanged(before: Descriptions, now: Descriptions) -> None:
    """Refuse to resume with other weights or preprocessing. Sites check their data themselves."""
    for name in sorted(before.keys() & now.keys()):
        old, new = before[name], now[name]
        changes = [
            _SOFTWARE[field]
            for field in ("weights", "preprocessing", "shape", "clip", "method")
            if getattr(old.software, field) != getattr(new.software, field)
        ]
        other_classes = not differs(old, new) and old.taught != new.taught
        if other_classes and old.teaches is None and new.teaches is not None:
            raise InputError(
                f"This run began when min_class_size counted cases. Site '{name}' no longer has "
                "its record of the run, and counting patients it would teach other classes. Put "
                "its cache back, or start a new run."
            )
        if changes or other_classes:
            raise InputError(
                f"Site '{name}' has another {[*changes, 'min_class_size'][0]} than this run began "
                "with. Put the old one back, or start a new run."
            )
