"""What a server's and a site's service share, such as child processes that end with them."""

import logging
import os
import pkgutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedsim.errors import InputError

# What a SuperLink complains of in normal use: a site that signs off to be sure, and our credential.
_ROUTINE = ("[/v1/fleet/deactivate-node]", "EXPERIMENTAL: SuperExec authentication")


@contextmanager
def tethered(
    program: str,
    arguments: Sequence[object],
    home: Path,
    grace: float,
    *,
    quiet: bool = False,
    environment: Mapping[str, str] | None = None,
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run MODULE:FUNCTION for as long as the block lasts, with Flower's files in `home`.

    It stops when its standard input closes, which the system sees to even if we are killed.
    It then has `grace` seconds to end in good order. Every user can read its `arguments`.
    """
    output = subprocess.DEVNULL if quiet else sys.stderr
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(grace), program, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        env={
            "FLWR_LOG_LEVEL": "WARNING",
            **os.environ,
            "FLWR_HOME": str(home),
            "PYTHONIOENCODING": "utf-8",  # As our own output, which it shares.
            **(environment or {}),
        },
    )
    try:
        yield process
    finally:
        process.communicate()  # Closes the pipe, and waits. After Ctrl-C, `with` would not wait.


@contextmanager
def service_folder(folder: Path, what: str) -> Iterator[None]:
    """Be the one service that keeps its state in `folder`.

    A service touches the file `alive` there while it is well, for a health check to look at.
    """
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        held = FileLock(folder / "lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"{what} is being served already. Stop that process first.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Allow it.") from error
    with held:
        (folder / "alive").unlink(missing_ok=True)
        try:
            yield
        finally:
            (folder / "alive").unlink(missing_ok=True)


def log_to_stderr(name: str) -> None:
    logger = logging.getLogger(name)
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)


def _take_tether() -> int:
    """Move the pipe out of standard input, where libraries and child processes would find it.

    On Windows, whoever touches a pipe that a thread is reading waits until that read ends.
    """
    tether = os.dup(0)
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return tether


def _stop_when_released(tether: int, grace: float) -> None:
    os.read(tether, 1)
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGTERM)
    else:  # Unlike a signal to this thread, it wakes the main one from its sleep.
        os.kill(os.getpid(), signal.SIGTERM)
    threading.Event().wait(grace)
    os._exit(1)


if __name__ == "__main__":
    watched = _take_tether(), float(sys.argv[1])
    threading.Thread(target=_stop_when_released, args=watched, daemon=True).start()
    del sys.argv[:2]
    if os.environ["FLWR_LOG_LEVEL"] == "WARNING":
        logging.disable(logging.INFO)  # Flower's web server does not heed that variable.
        logging.getLogger("flwr").addFilter(lambda line: not line.getMessage().startswith(_ROUTINE))
    pkgutil.resolve_name(sys.argv[0])()
