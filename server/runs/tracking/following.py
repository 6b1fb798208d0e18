"""Keep a tracker up with a run. Whatever goes wrong with it, the run goes on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from fedsim.errors import InputError, suggest
from server.progress import Listener, relay
from server.reporting.reports import build_report
from server.reporting.wording import command_line
from server.runs.tracking.trackers import TRACKERS, Tracker
from server.store import Workspace


def check_tracker(name: str) -> None:
    if name not in TRACKERS:
        raise InputError(f"Unknown tracker '{name}'. {suggest(name, TRACKERS)}")
    if not find_spec(name):
        raise InputError(
            f"Tracking with {TRACKERS[name].title} needs the extra '{name}'. In fedsim's folder, "
            f'install it with: pip install -c constraints.txt ".[{name}]"'
        )


@contextmanager
def following(
    workspace: Workspace, run_id: str, name: str | None, listener: Listener
) -> Iterator[Listener]:
    """Gives `listener`, through which the tracker of this `name` now hears of the run too.

    Without a name it is the tracker that the run had before, if any.
    """
    names = [name] if name else [n for n in TRACKERS if _mark(workspace, run_id, n).exists()]
    followers = [_Follower(workspace, run_id, each, listener) for each in names]

    def hear(event: str, *values: object) -> None:
        getattr(listener, event)(*values)
        for follower in followers if event in ("planned", "advanced") else ():
            follower.keep_up()

    try:
        yield relay(hear) if followers else listener
    finally:
        for follower in followers:
            follower.finish()


class _Follower:
    def __init__(self, workspace: Workspace, run_id: str, name: str, listener: Listener) -> None:
        self._workspace, self._run_id, self._name = workspace, run_id, name
        self._listener, self._kind = listener, TRACKERS[name]
        self._tracker: Tracker | None = None
        self._tests, self._has_failed = -1, False
        with self._guarded():
            _mark(workspace, run_id, name).touch()

    def keep_up(self) -> None:
        """A report grows only when a stage has been tested."""
        if not self._has_failed:
            with self._guarded():
                if (tests := len(self._workspace.load(self._run_id).metrics)) != self._tests:
                    self._tests = tests
                    self._log()

    def finish(self) -> None:
        """One that has failed gets another chance. A run that was refused leaves no trace."""
        with self._guarded():
            run = self._workspace.load(self._run_id)
            if self._tracker or run.rounds:
                self._log()

    def _log(self) -> None:
        if self._tracker is None:
            self._tracker = self._kind(self._workspace, self._run_id)
            self._listener.note(f"{self._kind.title} keeps this run in {self._tracker.place}.")
        self._tracker.log(build_report(self._workspace, self._run_id))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each library and each of its stores has its own classes.
            self._tracker, self._has_failed = None, True
            cause = str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
            words = "run", "--resume", self._run_id, "--track", self._name
            logging.getLogger(__name__).warning(
                "%s failed (%s). That does the run no harm. To log it afterwards: %s",
                *(self._kind.title, cause, command_line(self._workspace, *words)),
            )


def _mark(workspace: Workspace, run_id: str, name: str) -> Path:
    return workspace.run_folder(run_id) / f"tracked-by-{name}"
