"""Do a comparison's runs: in this process, or in one process for each of several devices."""

import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedsim.errors import InputError, RunError
from server.compare.jobs import Job
from server.embedded import Embedded
from server.planning.options import Options
from server.progress import Listener
from server.runs.launch import Launcher
from server.store import Workspace

Outcome = tuple[str | None, str | None]
"""The run's id if it has finished, or else its error."""


def carry_out(
    jobs: Sequence[Job],
    workspace: Workspace,
    devices: Sequence[str],
    begin: Callable[[Job, str], Listener],
) -> Iterator[tuple[Job, Outcome]]:
    """A run that fails does not stop the others. Bad input does.

    `begin` is told of each job and its device. Its listener hears only a run in this process.
    """
    if len(devices) == 1:
        for job in jobs:
            yield job, _do(job, workspace.folder, devices[0], begin(job, devices[0]))
        return
    context = multiprocessing.get_context("spawn")
    theirs, ours = context.Pipe(duplex=False)
    with ExitStack() as stack:
        free = [
            (stack.enter_context(ProcessPoolExecutor(1, context, _tether, (theirs,))), device)
            for device in devices
        ]
        stack.callback(ours.close)
        waiting = list(jobs)
        busy: dict[Future[Outcome], tuple[Job, tuple[ProcessPoolExecutor, str]]] = {}
        while waiting or busy:
            while waiting and free:
                job, (pool, device) = waiting.pop(0), free.pop(0)
                begin(job, device)
                future = pool.submit(_do, job, workspace.folder, device, Listener())
                busy[future] = job, (pool, device)
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                job, worker = busy.pop(future)
                free.append(worker)
                try:
                    yield job, future.result()
                except BrokenProcessPool:
                    raise RunError(
                        f"The process for '{job.title}' on {worker[1]} died, perhaps for lack of "
                        "memory. Give fewer --devices."
                    ) from None
        for pool, _ in free:
            pool.shutdown()


def _do(job: Job, folder: Path, device: str, listener: Listener) -> Outcome:
    launcher = Launcher(Workspace(folder), device, listener, partial(_federation, job))
    try:
        run = launcher.resume(job.run, job.options) if job.run else launcher.start(job.options)
        return run, None
    except RunError as error:
        return None, "\n".join([str(error), *getattr(error, "__notes__", ())])
    except (InputError, OSError):
        raise
    except Exception:  # The server's part of a method, perhaps the user's own.
        return None, traceback.format_exc()


def _federation(job: Job, options: Options) -> Embedded:
    """A job has those of federation.toml's settings already that act on its method."""
    return replace(Embedded.open(options), settings={}, roster=job.roster)


def _tether(parent: Any) -> None:  # A pipe's end has another type on Windows.
    """End when the parent closes its end or dies. A run can be resumed from any moment."""

    def watch() -> None:
        with suppress(EOFError, OSError):
            parent.recv()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
