"""Start a run or take one up again, and record how it ends."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedsim.config import Settings
from fedsim.errors import FedsimError, InputError
from fedsim.overrides import (
    anchor_backbone,
    flatten,
    preset_values,
    read_toml,
    resolve_settings,
)
from server.embedded import Embedded
from server.progress import Listener
from server.schedules import Roster
from server.store.workspace import Workspace, new_run_id


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user asked for. None leaves the choice to a file, the run itself or the default."""

    data: Path | None = None
    demo: str | None = None
    preset: str | None = None
    config: Path | None = None
    flags: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    device: str = "auto"
    cache: Path | None = None

    def __post_init__(self) -> None:
        if self.data is not None and self.demo is not None:
            raise InputError("Give --data or --demo, not both.")

    def values(self) -> dict[str, Any]:
        """The settings file, overruled by single settings, overruled by flags."""
        values = {}
        if self.config is not None:
            table = read_toml(self.config)
            if isinstance(table.get("settings"), dict):  # As in federation.toml.
                table |= table.pop("settings")
            values = anchor_backbone(table, self.config.parent)
        flags = {name: value for name, value in self.flags.items() if value is not None}
        return values | anchor_backbone(self.settings, Path()) | flags


def start(workspace: Workspace, options: Options, listener: Listener) -> str:
    """Do a new run to its end, and return its id."""
    values, run_id = options.values(), new_run_id()
    listener.working("Finding the sites")
    runtime = Embedded.open(options.data, options.demo, options.cache, options.device)
    settings = resolve_settings(runtime.settings | values, options.preset or "default")
    try:
        with workspace.claim(run_id):
            workspace.create(run_id, settings.model_dump(mode="json"), runtime.roster.model_dump())
            _drive(workspace, run_id, runtime, settings, listener)
    except InputError:
        # Refused before any training: there is nothing to resume, and it would hide the latest run.
        if run_id in workspace.run_ids() and not workspace.load(run_id).rounds:
            workspace.delete(run_id)
            runtime.forget(run_id)
        raise
    return run_id


def resume(workspace: Workspace, run_id: str | None, options: Options, listener: Listener) -> str:
    """Finish a run, by default the latest. `options.data` may say where its data has moved."""
    run_id = workspace.find(run_id)
    with workspace.claim(run_id):
        run = workspace.load(run_id)
        settings, roster = resolve_settings(run.settings), Roster.model_validate(run.federation)
        _refuse_changes(run_id, settings, roster, options)
        if run.status == "finished":
            listener.note(f"Run {run_id} is finished already.")
            return run_id
        data = options.data or (Path(roster.folder) if roster.folder else None)
        runtime = Embedded.open(data, roster.demo, options.cache, options.device)
        if missing := sorted(set(roster.sites) - set(runtime.roster.sites)):
            raise InputError(
                f"Run {run_id} has the site '{missing[0]}', which is not in {data}. "
                "Put it back, or give the run's own folder with --data."
            )
        workspace.set_status(run_id, "running")
        _drive(workspace, run_id, runtime.only(roster.sites), settings, listener)
    return run_id


def _refuse_changes(run_id: str, settings: Settings, roster: Roster, options: Options) -> None:
    own = flatten(settings.model_dump())
    preset = {k: v for k, v in preset_values(options.preset or "default").items() if k in own}
    asked = flatten(resolve_settings(own | preset | options.values()).model_dump())
    own["demo"], asked["demo"] = roster.demo, options.demo or roster.demo
    for name, value in own.items():
        if asked.get(name) != value:
            raise InputError(
                f"A resumed run keeps its own settings, and {run_id} has {name} = {value!r}. "
                "Leave that option out, or start a new run without --resume."
            )


def _drive(
    workspace: Workspace, run_id: str, runtime: Embedded, settings: Settings, listener: Listener
) -> None:
    try:
        listener.opened(run_id)
        runtime.run(workspace, run_id, settings, listener)
    except KeyboardInterrupt:
        workspace.set_status(run_id, "interrupted")
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, FedsimError) else type(error).__name__
        workspace.set_status(run_id, "failed", reason)
        raise
    workspace.set_status(run_id, "finished")
