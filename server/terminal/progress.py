"""Show a run as it goes, then its report; or how to resume it, if it stops."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Self

from rich import progress
from rich.table import Column
from rich.text import Text

from fedsim.errors import first_few
from fedsim.hosting.console import note, plain_console, show
from fedsim.protocol import Description
from fedsim.settings.sections import PrivacySettings
from server.errors import DivergedError
from server.progress import Listener
from server.reporting.reports import Report, build_report
from server.reporting.wording import command_line
from server.store import Workspace
from server.terminal.tables import print_report


class _TimeLeft(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        left = task.time_remaining
        return Text("" if left is None else f"{timedelta(seconds=left)} left")


class ProgressDisplay(Listener):
    """A progress bar with the time left; or plain lines, where stderr is no terminal."""

    def __init__(self, store: Workspace | None = None) -> None:
        """The run's record in `store` tells whether the sites' counts are exact."""
        self._store = store
        self.run_id: str | None = None
        self._console = plain_console(stderr=True)
        self._bars = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn(
                "{task.description}", markup=False, table_column=Column(ratio=3, no_wrap=True)
            ),
            progress.BarColumn(bar_width=None, table_column=Column(ratio=1)),
            progress.TaskProgressColumn(),
            _TimeLeft(),
            console=self._console,
            expand=True,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=3600,
            disable=not self._console.is_terminal,
        )
        self._task = self._bars.add_task("Starting", total=None)

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def opened(self, run_id: str) -> None:
        self.run_id = run_id
        self.note(f"Run {run_id}")

    def planned(self, order: Sequence[Description], done: float, total: float) -> None:
        for stage, site in enumerate(order, start=1):
            classes = first_few((f"{label} {n}" for label, n in site.classes.items()), 12)
            self.note(f"{stage} {site.site}: {self._size(site)}; {classes}")
        self._bars.reset(self._task, total=total, completed=int(done))
        self._bars.advance(self._task, 0)  # Starts the clock of the estimate.

    def _size(self, site: Description) -> str:
        cases, unnamed = sum(site.splits.values()), site.without_patient_id
        if self._privacy.epsilon is not None:
            return f"about {cases} {'patients or images' if unnamed else 'patients'}"
        if self._privacy.guarded:
            return f"about {cases} cases{', many without a patient id' * bool(unnamed)}"
        whose = [f"{site.patients - unnamed} patients"] if unnamed < cases else []
        whose += [f"{unnamed} cases without a patient id"] if unnamed else []
        return f"{cases} cases, {' and '.join(whose)}"

    @cached_property
    def _privacy(self) -> PrivacySettings:
        settings = self._store.load(self.run_id).settings if self._store and self.run_id else {}
        return PrivacySettings.model_validate(settings.get("privacy", {}))

    def working(self, activity: str) -> None:
        self._bars.update(self._task, description=activity)
        if self._bars.disable:
            left = self._bars.tasks[0].time_remaining
            self.note(f"{activity} ({timedelta(seconds=left)} left)" if left else activity)

    def advanced(self, work: float) -> None:
        self._bars.advance(self._task, work)

    def note(self, text: str) -> None:
        self._console.print(text)


def show_run(store: Workspace, carry_out: Callable[[Listener], str], *, as_json: bool) -> Report:
    """`carry_out` does the run and returns its id."""
    display = ProgressDisplay(store)
    try:
        with display:
            run_id = carry_out(display)
    except BaseException as error:
        if display.run_id in store.run_ids() and not isinstance(error, DivergedError):
            hint = f"To resume: {command_line(store, 'run', '--resume', str(display.run_id))}"
            if isinstance(error, KeyboardInterrupt):
                note(f"Interrupted. {hint}")
            error.add_note(f"Finished steps are kept. {hint}")
        raise
    report = build_report(store, run_id)
    show(report, print_report, store, as_json=as_json)
    return report
