"""What a server's and a site's service share, such as child processes that end with them."""

import logging
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path

from filelock import FileLock, Timeout

from fedsim.errors import InputError

LOOPBACK = "127.0.0.1"


@contextmanager
def tethered(
    program: str, arguments: Sequence[object], home: Path, grace: float, **environment: str
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run one of Flower's programs for as long as the block lasts, with its files in `home`.

    It stops when its standard input closes, which the system sees to even if we are killed.
    It then has `grace` seconds to end in good order.
    """
    # Flower starts its own helpers by name, and our environment need not be the active one.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(grace), program, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=sys.stderr,
        env={
            "FLWR_LOG_LEVEL": "WARNING",
            **os.environ,
            "PATH": path,
            "FLWR_HOME": str(home),
            **environment,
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


def bypass_proxy_on_loopback() -> None:
    """HTTPS_PROXY is for the way out. Flower's programs would also use it to reach each other."""
    given = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = f"{given},{LOOPBACK}" if given else LOOPBACK
    os.environ.update(no_proxy=given if given == "*" else hosts)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        port: int = probe.getsockname()[1]
    return port


def _stop_when_released(grace: float) -> None:
    os.read(sys.stdin.fileno(), 1)
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGTERM)
    else:  # Unlike a signal to this thread, it wakes the main one from its sleep.
        os.kill(os.getpid(), signal.SIGTERM)
    threading.Event().wait(grace)
    os._exit(1)


def _is_news(record: logging.LogRecord) -> bool:
    """A site signs off after its SuperNode to be sure, and a SuperLink calls that an error."""
    return not record.getMessage().startswith("[/v1/fleet/deactivate-node]")


if __name__ == "__main__":
    threading.Thread(target=_stop_when_released, args=[float(sys.argv[1])], daemon=True).start()
    del sys.argv[:2]
    if os.environ["FLWR_LOG_LEVEL"] == "WARNING":
        logging.disable(logging.INFO)  # A SuperNode's web server does not heed that variable.
        logging.getLogger("flwr").addFilter(_is_news)
    entry_points(group="console_scripts")[sys.argv[0]].load()()
