"""The record of all that a site sent: one line of JSON for each message, on disk before it goes."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, ValidationError

from fedsim.protocol import Statement

FILE_NAME = "ledger.jsonl"


class SentTensor(BaseModel):
    shape: list[int]
    dtype: str
    bytes: int


class Spent(BaseModel):
    """The Gaussian noise in a message."""

    patients: str
    """The split whose patients it concerns, or "all"."""
    cost: float
    """(sensitivity / deviation)^2, of all its numbers together."""
    repeated: bool
    """Whether the same numbers were sent before, so that this cost nothing more."""
    epsilon: float
    """What the run, and those that it comes from, have spent up to now."""
    account: str


class Entry(BaseModel):
    format: Literal[1] = 1
    time: AwareDatetime
    server: str
    kind: str
    """The kind of request that this answers, or "failure"."""
    run: str | None
    stage: int | None
    round: int | None
    header: dict[str, Any]
    """Every value in the message that is no tensor, in full."""
    tensors: dict[str, SentTensor]
    bytes: int
    sha256: str
    spent: Spent | None = None
    """None if it has no noise."""


def append(kit: Path, entry: Entry) -> None:
    (kit / FILE_NAME).touch(0o600)
    with (kit / FILE_NAME).open("a+b") as file:
        # A kill may have cut the last line short. Its message never left; keep it apart from ours.
        file.seek(max(file.tell() - 1, 0))
        start = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(start + entry.model_dump_json().encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def read(kit: Path) -> Iterator[Entry | int]:
    """The entries, oldest first. A line that is no entry gives its number."""
    path = kit / FILE_NAME
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                yield Entry.model_validate_json(line)
            except ValidationError:
                yield number


def statement(kit: Path, run: str) -> Statement:
    entries = [entry for entry in read(kit) if isinstance(entry, Entry) and entry.run == run]
    sizes = Counter[str]()
    for entry in entries:
        sizes[entry.kind] += entry.bytes
    spent = [entry.spent.epsilon for entry in entries if entry.spent]
    messages = Counter(entry.kind for entry in entries)
    return Statement(messages=messages, bytes=sizes, epsilon=max(spent, default=None))
