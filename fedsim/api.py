"""fedsim from Python."""

from collections.abc import Mapping
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

from server import launch
from server.options import Options
from server.progress import Listener
from server.reports import build_report
from server.store.workspace import Workspace
from server.terminal.progress import ProgressDisplay

_Path = str | PathLike[str] | None


def simulate(
    data: _Path = None,
    *,
    demo: str | None = None,
    schedule: str | None = None,
    method: str | None = None,
    task: str | None = None,
    preset: str | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    config: _Path = None,
    device: str = "auto",
    workspace: _Path = None,
    cache: _Path = None,
    resume: bool | str = False,
    progress: bool = False,
) -> dict[str, Any]:
    """Do what `fedsim run --json` does, and return the report.

    The arguments are that command's options. `settings` stands for `--set`, as in
    `{"train.epochs": 2}`; `resume` is True for the latest run, or a run's id; `progress` shows
    the progress bar on stderr.

    Raises `fedsim.errors.InputError` for bad input and `fedsim.errors.RunError` if the run fails.
    """
    options = Options.gather(
        data=_path(data),
        demo=demo,
        preset=preset,
        config=_path(config),
        flags={"schedule": schedule, "method": method, "task": task, "seed": seed},
        settings=settings or {},
        cache=_path(cache),
    )
    store = Workspace(_path(workspace))
    with ProgressDisplay() if progress else nullcontext(Listener()) as listener:
        if resume:
            run_id = launch.resume(
                store, None if resume is True else resume, options, device, listener
            )
        else:
            run_id = launch.start(store, options, device, listener)
    return build_report(store, run_id)


def _path(value: _Path) -> Path | None:
    return None if value is None else Path(value)
