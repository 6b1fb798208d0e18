"""One attempt at a run on a SuperLink, as two processes share it through the run's folder.

The command that submitted it holds a lock, and the ServerApp stops once that is free. The
ServerApp holds another, and writes its progress and how it ended as lines of JSON.
"""

import inspect
import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Self, get_type_hints

from filelock import FileLock, Timeout
from pydantic import TypeAdapter
from pydantic_core import to_json

from fedsim.errors import FedsimError, InputError, RunError
from server.errors import DivergedError, SiteInputError
from server.progress import Listener

_EVENTS = [name for name in vars(Listener) if not name.startswith("_")]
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
                raise _ERRORS[values["kind"]](values["message"])
            if event in _EVENTS:
                types = get_type_hints(getattr(Listener, event))
                getattr(listener, event)(
                    *(TypeAdapter(types[name]).validate_python(values[name]) for name in values)
                )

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
                yield _recorder(partial(_write, file))
            except FedsimError as error:
                kind = next((n for n, k in _ERRORS.items() if isinstance(error, k)), "RunError")
                _write(file, "failed", kind=kind, message=str(error))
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


def _write(file: BinaryIO, event: str, /, **values: Any) -> None:
    file.write(to_json([event, values]) + b"\n")


def _recorder(write: Callable[..., None]) -> Listener:
    listener = Listener()

    def record(event: str, /, *arguments: Any, **named: Any) -> None:
        call = inspect.signature(getattr(Listener(), event)).bind(*arguments, **named)
        call.apply_defaults()
        write(event, **call.arguments)

    for event in _EVENTS:
        setattr(listener, event, partial(record, event))
    return listener
