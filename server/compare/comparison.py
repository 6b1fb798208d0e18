"""Plan a comparison, and do the runs that it still lacks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fedsim.backbone import choose_device
from fedsim.errors import InputError
from fedsim.hosting.console import new_table, note, plain_console, print_whole
from server.compare.design import Request, Row, design
from server.compare.jobs import Job, plan_jobs
from server.compare.results.analysis import choose_score
from server.compare.results.folder import Folder
from server.compare.results.record import gather
from server.compare.workers import carry_out
from server.embedded import Embedded
from server.planning.options import Options
from server.planning.schedules import Roster
from server.reporting.reports import Report
from server.store import Workspace
from server.terminal.progress import ProgressDisplay

_STATES = {"finished": "Finished", "stopped": "To resume", "new": "New"}


@dataclass(frozen=True)
class Comparison:
    request: Request
    workspace: Workspace
    roster: Roster
    rows: list[Row]
    jobs: list[Job]
    score: str
    devices: list[str]
    folder: Folder | None
    """For its files, if they are wanted."""

    @classmethod
    def plan(
        cls, request: Request, options: Options, workspace: Workspace, devices: str, to: Path | None
    ) -> Self:
        """Refuses bad input, and starts no run."""
        federation = Embedded.open(options)
        rows = design(request, options, federation.settings, len(federation.sites))
        score = choose_score(request.score, [row.runs[0] for row in rows], request.validation)
        chosen = _devices(devices)
        jobs = plan_jobs(rows, options, federation, workspace, chosen[0])
        split = "validation" if request.validation else "test"
        folder = Folder(to, [job.subject for job in jobs], split) if to else None
        if folder:
            folder.check()
        return cls(request, workspace, federation.roster, rows, jobs, score, chosen, folder)

    def finish(self) -> Report:
        """What `fedsim compare --json` prints. Progress goes to stderr."""
        if self.folder:
            self.folder.prepare()
        try:
            self._do_the_rest()
        except KeyboardInterrupt:
            note("Interrupted. The same command goes on from here.")
            raise
        return gather(self.workspace, self.request, self.roster, self.rows, self.jobs, self.score)

    def _do_the_rest(self) -> None:
        left, total = [job for job in self.jobs if not job.finished], len(self.jobs)
        numbers = iter(range(1 + total - len(left), 1 + total))
        with _JobDisplay() as display:

            def begin(job: Job, device: str) -> _JobDisplay:
                where = f", on {device}" if self.devices[1:] else ""
                display.say(f"Run {next(numbers)} of {total}: {job.title}{where}")
                return display

            for job, outcome in carry_out(left, self.workspace, self.devices, begin):
                job.run, job.finished = outcome.run, outcome.error is None
                if outcome.error:
                    display.say(f"{job.title} failed: {outcome.error}")


def print_plan(jobs: Sequence[Report]) -> None:
    """Of jobs as JSON."""
    counts = Counter((job["row"], job["state"]) for job in jobs)
    console, table = plain_console(), new_table([""], list(_STATES.values()))
    for row in dict.fromkeys(job["row"] for job in jobs):
        table.add_row(row, *(str(counts[row, state]) for state in _STATES))
    print_whole(console, table)
    seeds = ", ".join(dict.fromkeys(str(job["settings"]["seed"]) for job in jobs))
    left = sum(job["state"] != "finished" for job in jobs)
    console.print(f"\nSeeds {seeds}. {left} of {len(jobs)} runs are left to do. None was started.")


class _JobDisplay(ProgressDisplay):
    """One line for each run, and in a terminal the bar of the current one."""

    def say(self, text: str) -> None:
        super().note(text)

    def note(self, text: str) -> None:
        """A single run's notes would bury the comparison's, and tell test scores."""


def _devices(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    try:
        for name in names:
            choose_device(name)
    except InputError as error:
        raise InputError(str(error).replace("--device ", "--devices ")) from None
    return names
