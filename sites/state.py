"""What a site remembers of one run between messages. It is all on disk, and all replaceable."""

from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError

from fedsim.files import write_atomically
from fedsim.tensors import Tensors, from_bytes, to_bytes
from sites.errors import StateLostError
from sites.manifest import Manifest


class RunState:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def manifest(self) -> Manifest | None:
        try:
            return Manifest.model_validate_json((self._folder / "manifest.json").read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def save_manifest(self, manifest: Manifest) -> None:
        write_atomically(self._folder / "manifest.json", manifest.model_dump_json().encode())

    def before_round(self, stage: int, round_number: int) -> Tensors:
        if round_number == 1:
            return {}
        try:
            return from_bytes(self._checkpoint(stage, round_number - 1).read_bytes())
        except (FileNotFoundError, SafetensorError) as error:
            raise StateLostError(f"The state after round {round_number - 1} is gone.") from error

    def save_round(self, stage: int, round_number: int, state: Tensors) -> None:
        """The round before stays, as the server may never get our reply and ask again."""
        write_atomically(self._checkpoint(stage, round_number), to_bytes(state))
        self._checkpoint(stage, round_number - 2).unlink(missing_ok=True)

    def forget_rounds(self) -> None:
        for checkpoint in self._folder.glob("*.safetensors"):
            checkpoint.unlink(missing_ok=True)

    def _checkpoint(self, stage: int, round_number: int) -> Path:
        return self._folder / f"stage-{stage}-round-{round_number}.safetensors"
