"""Plan a comparison, and do the runs that it still lacks."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fedsim.backbone import choose_device
from fedsim.errors import InputError
from fedsim.hosting.console import new_table, note, plain_console, print_whole
from server.compare.design import Request, design
from server.compare.jobs import Job, has_diverged, plan_jobs
from server.compare.results.analysis import choose_score
from server.compare.results.folder import Folder
from server.compare.results.record import gather
from server.compare.search import Search, candidate_rows
from server.compare.workers import carry_out
from server.embedded import Embedded
from server.planning.options import Options
from server.reporting.reports import Report
from server.store import Workspace
from server.terminal.progress import ProgressDisplay

_STATES = {"finished": "Finished", "stopped": "To resume", "new": "New", "diverged": "Diverged"}


class Comparison:
    def __init__(
        self, request: Request, options: Options, store: Workspace, devices: str, to: Path | None
    ) -> None:
        """Refuses bad input, and starts no run. `to` is for its files, if they are wanted."""
        federation = Embedded.open(options)
        self.request, self.workspace, self.roster = request, store, federation.roster
        self.rows = rows = design(request, options, federation.settings, len(federation.sites))
        self.score = choose_score(request.score, [row.runs[0] for row in rows], request.validation)
        self.devices = devices_in(devices)
        candidates = candidate_rows(rows, request.factors)
        jobs = plan_jobs(candidates, options, federation, store, self.devices[0])
        self.search = Search(jobs, store)
        kind = "validation" if request.validation else "test"
        kind += f", searched over {request.factors}" if request.factors else ""
        self.folder = Folder(to, [job.subject for job in jobs], kind) if to else None

    def plan(self) -> list[Report]:
        return list(self.search.plan())

    def finish(self) -> Report:
        """What `fedsim compare --json` prints. Progress goes to stderr."""
        if self.folder:
            self.folder.prepare()
        search, workspace = self.search, self.workspace
        finish_jobs(search.opening(), workspace, self.devices)
        following = search.following()
        if not all(job.finished for job in following):
            note("The other seeds have the same split, and take the rates that were chosen.")
            finish_jobs(following, workspace, self.devices)
        search.offer()
        return gather(workspace, self.request, self.roster, self.rows, search, self.score)


def finish_jobs(jobs: Sequence[Job], workspace: Workspace, devices: Sequence[str]) -> None:
    """Each then has its run, unless that failed."""
    left, total = [job for job in jobs if not (job.finished or job.lost)], len(jobs)
    numbers, display = iter(range(1 + total - len(left), 1 + total)), _JobDisplay()

    def begin(job: Job, device: str) -> _JobDisplay:
        where = f", on {device}" if devices[1:] else ""
        display.say(f"Run {next(numbers)} of {total}: {job.title}{where}")
        return display

    try:
        with display:
            for job, (run, error) in carry_out(left, workspace, devices, begin):
                job.run, job.finished, job.diverged = run, error is None, has_diverged(error)
                if job.lost:
                    display.say(f"{job.title} diverged, and is out of the search.")
                elif error:
                    display.say(f"{job.title} failed: {error}")
    except KeyboardInterrupt:
        note("Interrupted. The same command goes on from here.")
        raise


def print_plan(jobs: Sequence[Report]) -> None:
    """Of jobs as JSON."""
    counts = Counter((job["row"], job["state"]) for job in jobs)
    labels = dict.fromkeys(job["row"] for job in jobs)
    states = [
        each for each in _STATES if each != "diverged" or any(counts[r, each] for r in labels)
    ]
    rows = ([row, *(str(counts[row, state]) for state in states)] for row in labels)
    console = plain_console()
    print_whole(console, new_table([""], [_STATES[state] for state in states], rows))
    seeds = ", ".join(dict.fromkeys(str(job["settings"]["seed"]) for job in jobs))
    left = sum(job["state"] in ("stopped", "new") for job in jobs)
    console.print(f"\nSeeds {seeds}. {left} of {len(jobs)} runs are left to do. None was started.")


class _JobDisplay(ProgressDisplay):
    """One line for each run, and in a terminal the bar of the current one."""

    def say(self, text: str) -> None:
        super().note(text)

    def note(self, text: str) -> None:
        """A single run's notes would bury the comparison's, and tell test scores."""


def devices_in(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    try:
        for name in names:
            choose_device(name)
    except InputError as error:
        raise InputError(str(error).replace("--device ", "--devices ")) from None
    return names
