"""Stable hashes: of values, of files, and as seeds for random streams."""

import hashlib
import json
from pathlib import Path


def fingerprint(*parts: object) -> str:
    """SHA-256 of JSON values, the same in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def file_fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def derive_seed(*parts: object) -> int:
    """A 60-bit seed for the stream that `parts` name, whatever ran before it."""
    return int(fingerprint(*parts)[:15], 16)
