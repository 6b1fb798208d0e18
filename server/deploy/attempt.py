"""One attempt at a run on a SuperLink, as two processes share it through the run's folder.

The command that submitted it holds a lock, and the ServerApp stops once that is free. The
ServerApp holds another, and writes its progress and how it ended as lines of JSON.
"""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, Self

from filelock import FileLock, Timeout
from pydantic_core import to_json

from fedsim.errors import FedsimError, InputError, RunError
from fedsim.protocol import Description
from server.errors import DivergedError, SiteInputError
from server.progress import Listener, relay

_ERRORS = {kind.__name__: kind for kind in (DivergedError, SiteInputError, InputError, RunError)}


class AbandonedError(RunError):
    """The command that submitted this run has ended."""


class Attempt:
    def __init__(self, run_folder: Path, token: str) -> None:
        self.token = token
        self._log = run_folder / f"attempt-{token}.jsonl"
        self._submitter = run_folder / f"attempt-{token}.lock"
        # One for all attempts, so that two ServerApps never write to one run.
        self._driver = run_folder / "server.lock"
        self._read = 0
        self.began = self.finished = False

    @classmethod
    @contextmanager
    def submit(cls, run_folder: Path) -> Iterator[Self]:
        """The command's side."""
        attempt = cls(run_folder, secrets.token_hex(8))
        try:
            with FileLock(attempt._submitter):
                attempt._log.touch()
                yield attempt
        finally:
            for path in run_folder.glob("attempt-*"):
                with suppress(OSError):  # Windows, while the ServerApp has it open.
                    path.unlink()

    def replay(self, listener: Listener) -> None:
        """Pass on what has happened since the last call. Raises what the ServerApp raised."""
        with self._log.open("rb") as file:
            file.seek(self._read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read += sum(map(len, lines))
        for event, values in map(json.loads, lines):
            self.began = True
            self.finished = event in ("finished", "failed")
            if event == "failed":
                kind, message = values
                raise _ERRORS[kind](message)
            if event == "planned":
                values[0] = [Description.model_validate(site) for site in values[0]]
            if hasattr(Listener, event):
                getattr(listener, event)(*values)

    def is_driven(self, wait: float = 0) -> bool:
        """Whether a ServerApp is at work on the run, and still is after `wait` seconds."""
        return _is_held(self._driver, wait)

    @contextmanager
    def drive(self) -> Iterator[Listener]:
        """The ServerApp's side."""
        if not self._log.is_file():
            raise RunError(
                f"The SuperLink cannot see {self._log.parent}. Submit runs on its machine, "
                "with a workspace that it can write to."
            )
        with FileLock(self._driver), self._log.open("ab", buffering=0) as file:
            self.check_wanted()
            _write(file, "began")
            try:
                yield relay(partial(_write, file))
            except FedsimError as error:
                kind = next((n for n, k in _ERRORS.items() if isinstance(error, k)), "RunError")
                _write(file, "failed", kind, str(error))
                raise
            _write(file, "finished")

    def check_wanted(self) -> None:
        if not (self._log.exists() and _is_held(self._submitter)):
            raise AbandonedError("The command that submitted this run has ended.")


def _is_held(lock: Path, wait: float = 0) -> bool:
    try:
        with FileLock(lock, timeout=wait):
            return False
    except Timeout:
        return True


def _write(file: BinaryIO, event: str, *values: object) -> None:
    file.write(to_json([event, values]) + b"\n")
