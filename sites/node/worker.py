"""Answer each message in a process of its own, which gives all its memory back and can be killed.

On Linux it is forked from one that has imported torch already, and starts in a moment.
"""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

from flwr.app import Context, Message

from fedsim.hosting.processes import log_to_stderr
from sites.client import app

_WATCH_SECONDS = 3


class Workers:
    def __init__(self) -> None:
        # Else they would import from the current folder first, which may be a kit or the data.
        os.environ["PYTHONSAFEPATH"] = "1"
        os.environ["PYTHONIOENCODING"] = "utf-8"  # As our own log, which they share.
        self._processes = multiprocessing.get_context("spawn")
        if sys.platform == "linux":
            from multiprocessing import forkserver

            # Asking CUDA's driver whether there is a GPU would make it useless after a fork.
            os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
            forkserver.set_forkserver_preload([__name__, "sites.node.preload"])
            # It inherits this. Else Ctrl-C would end its imports with a traceback.
            handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
            try:
                forkserver.ensure_running()
            finally:
                signal.signal(signal.SIGINT, handler)
            self._processes = multiprocessing.get_context("forkserver")  # type: ignore[assignment]

    def answer(
        self, message: Message, context: Context, wanted: Callable[[], bool]
    ) -> Message | None:
        """The ClientApp's reply, or None as soon as it is no longer `wanted`."""
        ours, theirs = self._processes.Pipe(duplex=False)
        process = self._processes.Process(target=_work, args=(message, context, theirs))
        process.start()
        theirs.close()
        try:
            while not ours.poll(_WATCH_SECONDS):
                if not wanted():
                    return None
            reply: Message = ours.recv()
        except (EOFError, OSError):
            process.join()
            logging.getLogger("sites").error(
                "The work ended with exit code %s. If that is -9, memory ran out.", process.exitcode
            )
            return app.report_crash(message, context)
        finally:
            process.kill()
            process.join()
            ours.close()
        return reply


def _work(message: Message, context: Context, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to act on.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    log_to_stderr("sites")
    parent.send(app.app(message, context))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
