"""Start a run or take one up again, and record how it ends.

A run is on record before anything slow happens, so that it can be resumed however early it died.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from fedsim.admission import idle_absence
from fedsim.errors import FedsimError, InputError
from fedsim.methods import resolving
from fedsim.settings.files import flatten
from fedsim.settings.sections import Settings
from server.embedded import Embedded, find_journal, forget_run, vault
from server.errors import DivergedError, can_resume
from server.planning.deployable import check_deployable, check_public_lists
from server.planning.options import Options
from server.progress import Listener
from server.runs.tracking.following import check_tracker, following
from server.store import Journal, Workspace, new_run_id
from server.store.tables import Run

if TYPE_CHECKING:
    from server.deploy.runtime import Deployed, OnGrid

Runtime: TypeAlias = "Embedded | Deployed | OnGrid"
"""A way to reach a federation's sites."""

# They say how long to wait for a site, not what is learnt.
_CHANGEABLE = ("absence.deadline", "absence.policy")


def chosen_runtime(options: Options) -> Runtime:
    if options.superlink is None:
        return Embedded.open(options)
    from server.deploy.runtime import Deployed

    return Deployed.open(options)


@dataclass(frozen=True)
class Launcher:
    """Takes runs to their end. `start` and `resume` return the run's id."""

    workspace: Workspace
    device: str
    listener: Listener
    open_runtime: Callable[[Options], Runtime] = chosen_runtime
    track: str | None = None
    """The name of a tracker. A resumed run keeps the one that it had."""

    def __post_init__(self) -> None:
        if self.track is not None:
            check_tracker(self.track)

    def start(self, options: Options) -> str:
        workspace, run_id = self.workspace, new_run_id()
        if options.data is None and options.demo is None and options.deployment is None:
            options = options.model_copy(update={"demo": "lesions"})
        try:
            with workspace.claim(run_id):
                workspace.create(run_id, options.record())
                with self._following(run_id) as listener, self._recording(run_id):
                    runtime, settings = self._prepare(run_id, options)
                    runtime.run(workspace, run_id, settings, self.device, listener)
        except InputError:
            discard_untrained(workspace, run_id)
            raise
        return run_id

    def resume(self, run_id: str | None, options: Options) -> str:
        """By default the latest run. `options` may say where its folders have moved."""
        workspace, run_id = self.workspace, self.workspace.find(run_id)
        with workspace.claim(run_id):
            run = workspace.load(run_id)
            own = Options.model_validate(run.options)
            if run.status == "finished":
                _as_resumed(run_id, resolving.read_settings(run.settings), own, options)
                with self._following(run_id) as listener:
                    listener.note(f"Run {run_id} is finished already.")
                return run_id
            if not can_resume(run.error):
                raise DivergedError(f"Run {run_id} would fail again as it did. {run.error}")
            runtime, settings = self._prepare(run_id, own.moved(options))
            own = Options.model_validate(workspace.load(run_id).options).moved(options)
            settings = _as_resumed(run_id, settings, own, options)
            self._bring_statistics(run_id, runtime, settings)
            asked = {"options": own.record(), "settings": settings.model_dump(mode="json")}
            workspace.update(run_id, status="running", error=None, **asked)
            with self._following(run_id) as listener, self._recording(run_id):
                runtime.run(workspace, run_id, settings, self.device, listener)
        return run_id

    def _following(self, run_id: str) -> AbstractContextManager[Listener]:
        return following(self.workspace, run_id, self.track, self.listener)

    def _bring_statistics(self, run_id: str, runtime: Runtime, settings: Settings) -> None:
        """A simulation may go on with another cache, or as a deployed run."""
        own = vault(run_id, settings, runtime.cache) if isinstance(runtime, Embedded) else None
        here, there = Journal(self.workspace, run_id, own), find_journal(self.workspace, run_id)
        for name in sorted(here.missing() - there.missing()):
            here.commit([], {name: there.read(name)})

    def _prepare(self, run_id: str, options: Options) -> tuple[Runtime, Settings]:
        """Find the sites, and settle the run's settings and roster unless that has been done."""
        demo = options.demo and not options.data
        self.listener.working("Preparing the demo's images" if demo else "Finding the sites")
        runtime, run = self.open_runtime(options), self.workspace.load(run_id)
        if run.settings:
            settings = resolving.read_settings(run.settings)
        else:
            preset = options.preset or "default"
            values = resolving.overruled(runtime.settings, options.values, preset)
            settings = resolving.resolve_settings(values, preset)
            if not options.superlink:
                for key in resolving.given_keys(options.values) & {*_CHANGEABLE}:
                    raise InputError(idle_absence(key))
        if not isinstance(runtime, Embedded):
            check_deployable(settings)
        if run.settings:
            return runtime.only(run.federation["sites"]), settings
        if options.deployment is None and settings.privacy.guarded:  # The data is at hand.
            settings = resolving.changed(settings, Embedded.open(options).public_lists(settings))
        check_public_lists(settings)
        given = sorted(resolving.given_keys(values))
        self.workspace.update(
            run_id,
            options=options.model_copy(update={"given": given}).record(),
            settings=settings.model_dump(mode="json"),
            federation=runtime.roster.model_dump(),
        )
        return runtime, settings

    @contextmanager
    def _recording(self, run_id: str) -> Iterator[None]:
        try:
            self.listener.opened(run_id)
            yield
        except KeyboardInterrupt:
            self.workspace.update(run_id, status="interrupted")
            raise
        except Exception as error:
            reason = str(error) if isinstance(error, FedsimError) else type(error).__name__
            self.workspace.update(run_id, status="failed", error=reason)
            raise
        self.workspace.update(run_id, status="finished")


def discard_untrained(workspace: Workspace, run_id: str, inherited: int = 0) -> bool:
    """Of a run that was refused: there is nothing to resume, and it would hide the one before it.

    It stays if it has done any rounds besides those `inherited`, or if sites have paid for it.
    """
    if run_id not in workspace.run_ids() or len((run := workspace.load(run_id)).rounds) > inherited:
        return False
    if run.sites and not run.parent and flatten(run.settings).get("privacy.epsilon"):
        return False
    workspace.delete(run_id)
    forget_run(run_id, Options.model_validate(run.options).cache)
    return True


def delete(workspace: Workspace, run_id: str, confirmed: Callable[[str], bool]) -> Run:
    """For good, if `confirmed` says yes to the question. Returns what was on record."""
    run = workspace.load(workspace.find(run_id))
    if workspace.has_files_elsewhere(run.id):
        raise InputError(
            f"The files of run {run.id} are not in {workspace.folder}. Give --workspace the "
            "folder that has them; or, if they are lost, make the folder "
            f"{workspace.run_folder(run.id)}."
        )
    options = Options.model_validate(run.options)
    sites = ", ".join(site.name for site in run.sites) or "no site yet"
    saved = run.settings.get("save_case_scores") and not options.deployment
    question = f"Delete run {run.id} ({sites}){' and its saved case scores' if saved else ''}"
    if not confirmed(f"{question} for good?"):
        raise InputError(f"Run {run.id} was not deleted. Answer y, or give --yes.")
    with workspace.claim(run.id):
        forget_run(run.id, options.cache)  # First: a run left on record can be deleted again.
        workspace.delete(run.id)
    return run


def _as_resumed(run_id: str, settings: Settings, begun: Options, options: Options) -> Settings:
    """With what `options` may change. Any other change is refused."""
    own = flatten(settings.model_dump())
    # The run's own preset is no change, whatever overruled parts of it when the run began.
    other = options.preset if options.preset != begun.preset else None
    used, preset = resolving.acting(own), resolving.preset_values(other or "default")
    changes = {key: value for key, value in preset.items() if key in used} | options.values
    settings = resolving.changed(settings, changes)
    asked = flatten(settings.model_dump())
    own["demo"], asked["demo"] = begun.demo, options.demo or begun.demo
    for name, value in own.items():
        if asked.get(name) != value and name not in _CHANGEABLE:
            raise InputError(
                f"A resumed run keeps its own settings, and {run_id} has {name} = {value!r}. "
                "Leave that option out, or start a new run without --resume."
            )
    return settings
