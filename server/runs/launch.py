"""Start a run or take one up again, and record how it ends.

A run is on record before anything slow happens, so that it can be resumed however early it died.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, Self

from fedsim.admission import idle_absence
from fedsim.errors import FedsimError, InputError
from fedsim.methods import resolving
from fedsim.settings.files import flatten
from fedsim.settings.sections import Settings
from server.coordination.checks import check_deployable
from server.embedded import Embedded, forget_run
from server.errors import DivergedError, can_resume
from server.planning.options import Options
from server.planning.schedules import Roster
from server.progress import Listener
from server.store import Workspace, new_run_id
from server.store.tables import Run

# They say how long to wait for a site, not what is learnt.
_CHANGEABLE = ("absence.deadline", "absence.policy")


class Runtime(Protocol):
    """A way to reach a federation's sites."""

    @property
    def settings(self) -> dict[str, Any]: ...

    @property
    def roster(self) -> Roster: ...

    def only(self, names: list[str]) -> Self: ...

    def run(
        self, workspace: Workspace, run_id: str, settings: Settings, device: str, listener: Listener
    ) -> None: ...


OpenRuntime = Callable[[Options], Runtime]


def chosen_runtime(options: Options) -> Runtime:
    if options.superlink is None:
        return Embedded.open(options)
    from server.deploy.runtime import Deployed

    return Deployed.open(options)


def start(
    workspace: Workspace,
    options: Options,
    device: str,
    listener: Listener,
    open_runtime: OpenRuntime = chosen_runtime,
) -> str:
    """Do a new run to its end, and return its id."""
    run_id = new_run_id()
    if options.data is None and options.demo is None and options.deployment is None:
        options = options.model_copy(update={"demo": "lesions"})
    try:
        with workspace.claim(run_id):
            workspace.create(run_id, options.record())
            with _recording(workspace, run_id, listener):
                runtime, settings = _prepare(workspace, run_id, options, listener, open_runtime)
                runtime.run(workspace, run_id, settings, device, listener)
    except InputError:
        discard_untrained(workspace, run_id)
        raise
    return run_id


def resume(
    workspace: Workspace,
    run_id: str | None,
    options: Options,
    device: str,
    listener: Listener,
    open_runtime: OpenRuntime = chosen_runtime,
) -> str:
    """Finish a run, by default the latest. `options` may say where its folders have moved."""
    run_id = workspace.find(run_id)
    with workspace.claim(run_id):
        run = workspace.load(run_id)
        own = Options.model_validate(run.options)
        if run.status == "finished":
            _as_resumed(run_id, resolving.read_settings(run.settings), own.demo, options)
            listener.note(f"Run {run_id} is finished already.")
            return run_id
        if not can_resume(run.error):
            raise DivergedError(f"Run {run_id} would fail again as it did. {run.error}")
        runtime, settings = _prepare(workspace, run_id, moved(own, options), listener, open_runtime)
        own = moved(Options.model_validate(workspace.load(run_id).options), options)
        settings = _as_resumed(run_id, settings, own.demo, options)
        workspace.update(
            run_id,
            status="running",
            error=None,
            options=own.record(),
            settings=settings.model_dump(mode="json"),
        )
        with _recording(workspace, run_id, listener):
            runtime.run(workspace, run_id, settings, device, listener)
    return run_id


def discard_untrained(workspace: Workspace, run_id: str, inherited: int = 0) -> bool:
    """Of a run that was refused: there is nothing to resume, and it would hide the one before it.

    It stays if it has done any rounds besides those `inherited`.
    """
    if run_id not in workspace.run_ids() or len((run := workspace.load(run_id)).rounds) > inherited:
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


def moved(own: Options, now: Options) -> Options:
    if now.deployment:
        own = own.model_copy(update={"data": None, "demo": None, "cache": None})
    places = ("data", "cache", "superlink")
    return own.model_copy(update={key: getattr(now, key) or getattr(own, key) for key in places})


def _prepare(
    workspace: Workspace,
    run_id: str,
    options: Options,
    listener: Listener,
    open_runtime: OpenRuntime,
) -> tuple[Runtime, Settings]:
    """Find the sites, and settle the run's settings and roster unless that has been done."""
    demo = options.demo and not options.data
    listener.working("Preparing the demo's images" if demo else "Finding the sites")
    runtime, run = open_runtime(options), workspace.load(run_id)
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
    given = sorted(resolving.given_keys(values))
    workspace.update(
        run_id,
        options=options.model_copy(update={"given": given}).record(),
        settings=settings.model_dump(mode="json"),
        federation=runtime.roster.model_dump(),
    )
    return runtime, settings


def _as_resumed(run_id: str, settings: Settings, demo: str | None, options: Options) -> Settings:
    """With what `options` may change. Any other change is refused."""
    own = flatten(settings.model_dump())
    used, preset = resolving.acting(own), resolving.preset_values(options.preset or "default")
    changes = {key: value for key, value in preset.items() if key in used} | options.values
    settings = resolving.changed(settings, changes)
    asked = flatten(settings.model_dump())
    own["demo"], asked["demo"] = demo, options.demo or demo
    for name, value in own.items():
        if asked.get(name) != value and name not in _CHANGEABLE:
            raise InputError(
                f"A resumed run keeps its own settings, and {run_id} has {name} = {value!r}. "
                "Leave that option out, or start a new run without --resume."
            )
    return settings


@contextmanager
def _recording(workspace: Workspace, run_id: str, listener: Listener) -> Iterator[None]:
    try:
        listener.opened(run_id)
        yield
    except KeyboardInterrupt:
        workspace.update(run_id, status="interrupted")
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, FedsimError) else type(error).__name__
        workspace.update(run_id, status="failed", error=reason)
        raise
    workspace.update(run_id, status="finished")
