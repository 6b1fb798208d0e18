"""A file in the cache that is read back exactly as it was written, or not at all.

It is plain safetensors or JSON, and begins with a field `sha256`: the hash of the entry's name and
of the whole file, with zeros in that field's place.
"""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError

from fedsim.io.files import write_atomically

if TYPE_CHECKING:
    from fedsim.tensors import Tensors

RecordT = TypeVar("RecordT", bound=BaseModel)

_BLANK = "0" * 64
_FIELD = re.compile(rb'(?:.{8}\{"__metadata__":)?\{"sha256":"(.{64})"', re.DOTALL)


@dataclass(frozen=True)
class Entry:
    """`name` is its path within `folder`. The folder may move, but the file not within it.

    Reading gives None if it is missing or damaged. `unchecked` also accepts a file that has no
    checksum, as fedsim 0.2 wrote them.
    """

    folder: Path
    name: str

    @property
    def path(self) -> Path:
        return self.folder / self.name

    def tensors(self, *, unchecked: bool = False) -> "Tensors | None":
        from fedsim.tensors import from_bytes  # It loads torch.

        try:
            return from_bytes(self._read(unchecked))
        except SafetensorError:
            return None

    def save_tensors(self, tensors: "Tensors", *, durable: bool = True) -> None:
        from fedsim.tensors import to_bytes

        self._write(to_bytes(tensors, {"sha256": _BLANK}), durable)

    def record(self, kind: type[RecordT], *, unchecked: bool = False) -> RecordT | None:
        try:
            return kind.model_validate_json(self._read(unchecked))
        except ValidationError:
            return None

    def save_record(self, record: BaseModel, *, durable: bool = True) -> None:
        """Its class needs a field, and must ignore unknown keys, as pydantic does by default."""
        self._write(f'{{"sha256":"{_BLANK}",{record.model_dump_json()[1:]}'.encode(), durable)

    def _read(self, unchecked: bool) -> bytes:
        """Empty, unless it is sound."""
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            return b""
        if field := _FIELD.match(content):
            return content if field[1] == self._checksum(content, field.start(1)) else b""
        return content if unchecked else b""

    def _write(self, content: bytes, durable: bool) -> None:
        checksum = self._checksum(content, content.index(_BLANK.encode()))
        write_atomically(self.path, content.replace(_BLANK.encode(), checksum, 1), durable=durable)

    def _checksum(self, content: bytes, start: int) -> bytes:
        digest = hashlib.sha256(f"{self.name}\0".encode() + content[:start] + _BLANK.encode())
        digest.update(memoryview(content)[start + len(_BLANK) :])
        return digest.hexdigest().encode()
