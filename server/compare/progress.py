"""A comparison's plan, and its progress."""

from collections import Counter
from collections.abc import Sequence

from fedsim.hosting.console import new_table, plain_console, print_json, print_whole
from server.compare.jobs import Job
from server.reporting.reports import Report
from server.terminal.progress import ProgressDisplay

_STATES = {"finished": "Finished", "stopped": "To resume", "new": "New"}


def print_plan(jobs: Sequence[Job], *, as_json: bool) -> None:
    if as_json:
        print_json([_as_json(job) for job in jobs])
        return
    counts = Counter((job.row, _state(job)) for job in jobs)
    console, table = plain_console(), new_table([""], list(_STATES.values()))
    for row in dict.fromkeys(job.row for job in jobs):
        table.add_row(row, *(str(counts[row, state]) for state in _STATES))
    print_whole(console, table)
    seeds = ", ".join(dict.fromkeys(str(job.settings.seed) for job in jobs))
    left = sum(not job.finished for job in jobs)
    console.print(f"\nSeeds {seeds}. {left} of {len(jobs)} runs are left to do. None was started.")


class JobDisplay(ProgressDisplay):
    """One line for each run, and in a terminal the bar of the current one."""

    def say(self, text: str) -> None:
        super().note(text)

    def note(self, text: str) -> None:
        """A single run's notes would bury the comparison's, and tell test scores."""


def _as_json(job: Job) -> Report:
    settings = job.settings.model_dump(mode="json")
    return {"row": job.row, "state": _state(job), "run": job.run, "settings": settings}


def _state(job: Job) -> str:
    return "finished" if job.finished else "stopped" if job.run else "new"
