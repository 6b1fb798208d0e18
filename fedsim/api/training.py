"""The functions that make one run: a new one, a repeat, or one that takes another further."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

from fedsim.api.arguments import (
    AnyMethod,
    Data,
    File,
    Json,
    Values,
    beside_run,
    gather,
    open_workspace,
)
from fedsim.api.results import Report
from fedsim.errors import InputError
from fedsim.hosting.console import note

if TYPE_CHECKING:
    from server.runs.launch import Launcher
    from server.store import Workspace


def simulate(
    data: "Data | None" = None,
    *,
    demo: str | None = None,
    schedule: str | None = None,
    method: "AnyMethod | None" = None,
    task: str | None = None,
    preset: str | None = None,
    seed: int | None = None,
    settings: Values | None = None,
    config: File | None = None,
    device: str = "auto",
    workspace: File | None = None,
    cache: File | None = None,
    superlink: File | None = None,
    resume: bool | str = False,
    track: str | None = None,
    progress: bool = False,
) -> Report:
    """Let the sites teach one model in turn, as `fedsim run` does, and return the report.

    `data` is a federation's folder, a pandas table with a column `site`, or a dictionary of tables
    by site. `method` is a name, or a subclass of `fedsim.extend.Method`. `settings` stands for
    `--set`, as in `{"train.epochs": 2}`. `resume` is True for the latest run, or a run's id.
    `track` is "tensorboard" or "mlflow". `progress` shows the progress on stderr.

    Raises `fedsim.errors.InputError` for bad input and `fedsim.errors.RunError` if the run fails.
    """
    store, stopped = open_workspace(workspace), resume if isinstance(resume, str) else None
    options = gather(
        settings,
        data=beside_run(store, stopped, data, cache) if resume else data,
        cache=cache,
        config=config,
        superlink=superlink,
        demo=demo,
        preset=preset,
        schedule=schedule,
        method=method,
        task=task,
        seed=seed,
    )

    def carry_out(launcher: "Launcher") -> str:
        return launcher.resume(stopped, options) if resume else launcher.start(options)

    return launch(carry_out, store, device, progress, silent=True, track=track)


def repeat(
    source: File | None = None,
    *,
    data: "Data | None" = None,
    demo: str | None = None,
    settings: Values | None = None,
    device: str = "auto",
    workspace: File | None = None,
    cache: File | None = None,
    progress: bool = False,
) -> Report:
    """Do a run again from its record, and say on stderr whether the results are the same.

    `source` is a run, by default the latest, or the file of its JSON report. `settings` may only
    say where files have moved.
    """
    from server.runs import repeat as repeating

    store, now = open_workspace(workspace), gather(settings, data=data, demo=demo, cache=cache)
    record, options = repeating.read_record(store, None if source is None else str(source), now)
    report = launch(partial(repeating.repeat, record, options), store, device, progress)
    note(repeating.verdict(record, report))
    return report


def update(
    run: str | None = None,
    *,
    data: "Data | None" = None,
    site: str | None = None,
    margin: float = 5,
    settings: Values | None = None,
    device: str = "auto",
    workspace: File | None = None,
    cache: File | None = None,
    superlink: File | None = None,
    progress: bool = False,
) -> Report:
    """Teach a finished run what is new or corrected at its sites, or at one `site`, as a new run.

    `data` is the whole federation as it is today. `margin` is how many points a site may lose on
    its validation cases. If nothing has changed, the report is that of the run itself.
    """
    from server.runs import descent

    if not 0 <= margin <= 100:
        raise InputError("Give margin a number of points, from 0 to 100.")
    store = open_workspace(workspace)
    folder = beside_run(store, run, data, cache)
    places = gather(settings, data=folder, cache=cache, superlink=superlink)
    return launch(partial(descent.update, run, site, margin / 100, places), store, device, progress)


def score(
    run: str | None = None,
    *,
    settings: Values | None = None,
    data: "Data | None" = None,
    device: str = "auto",
    workspace: File | None = None,
    cache: File | None = None,
    superlink: File | None = None,
    progress: bool = False,
) -> Report:
    """Score a finished run by another threshold or other subgroups, as a new run. None trains.

    `settings` may give positive, negative, target_sensitivity or subgroups.
    """
    from server.runs import descent

    store = open_workspace(workspace)
    folder = beside_run(store, run, data, cache)
    places = gather(settings, data=folder, cache=cache, superlink=superlink)
    return launch(partial(descent.score, run, places), store, device, progress)


def join(
    site: File,
    run: str | None = None,
    *,
    settings: Values | None = None,
    data: "Data | None" = None,
    device: str = "auto",
    workspace: File | None = None,
    cache: File | None = None,
    superlink: File | None = None,
    progress: bool = False,
) -> Report:
    """Add a site to a finished run, as a new run. Only the newcomer trains.

    `site` is its folder, or its name in `data`, which then holds the earlier sites too.
    """
    from server.runs import membership

    store = open_workspace(workspace)
    folder = beside_run(store, run, data, cache)
    places = gather(settings, data=folder, cache=cache, superlink=superlink)
    return launch(partial(membership.join, run, str(site), places), store, device, progress)


def withdraw(
    site: str,
    run: str | None = None,
    *,
    retrain: bool = True,
    data: "Data | None" = None,
    device: str = "auto",
    workspace: File | None = None,
    cache: File | None = None,
    superlink: File | None = None,
    progress: bool = False,
) -> Report:
    """Take a site out of a finished run, as a new run. What still holds it is named on stderr.

    `retrain` repeats the later stages, so that nothing inherited from the site remains.
    """
    from server.runs import membership

    store = open_workspace(workspace)
    places = gather(data=beside_run(store, run, data, cache), cache=cache, superlink=superlink)
    leave = partial(membership.withdraw, run, site, places, retrain=retrain)
    report = launch(leave, store, device, progress)
    name_traces(store, site, report)
    return report


def name_traces(store: "Workspace", site: str, report: Json) -> None:
    """Of a site that has withdrawn in the run of this report."""
    from server.reporting.wording import command_line
    from server.runs import membership

    if heirs := report["change"]["traces"].get(site):
        again = command_line(store, "withdraw", site, report["run"])
        note(f"\nTo train {', '.join(heirs)} again without what came from {site}: {again}")
    if holders := membership.runs_holding(store, site, besides=report["run"]):
        note(f"\nThese other runs still hold what {site} sent or taught. To remove them:")
        for holder in holders:
            note(f"  {command_line(store, 'runs', 'delete', holder)}")


def launch(
    carry_out: Callable[["Launcher"], str],
    store: "Workspace",
    device: str,
    progress: bool,
    *,
    silent: bool = False,
    track: str | None = None,
) -> Report:
    """Unless it is `silent`, what the user should know goes to stderr even without `progress`."""
    from server.progress import Listener
    from server.runs.launch import Launcher
    from server.terminal.progress import ProgressDisplay

    class Notes(Listener):
        def note(self, text: str, /) -> None:
            if not silent:
                note(text)

    with ProgressDisplay(store) if progress else nullcontext(Notes()) as listener:
        run = carry_out(Launcher(store, device, listener, track=track))
    return Report.of(store, run)
