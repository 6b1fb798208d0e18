"""What a site remembers of one run between messages. It is all on disk."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from fedsim.fingerprints import fingerprint
from fedsim.io.names import folder_name
from sites.cache.entry import Entry
from sites.cases.likeness import Picture
from sites.cases.manifest import Manifest
from sites.errors import StateLostError

if TYPE_CHECKING:
    from fedsim.tensors import Tensors


def scores_folder(cache: Path, run: str, site: str) -> Path:
    """Named for the site. Many disks ignore letter case, so of North and north one gets a hash."""
    scores, name = cache / "scores" / run, folder_name(site)
    apart, there = f"{name[:40]}-{fingerprint(site)[:16]}", {each.name for each in scores.glob("*")}
    is_taken = name not in there and name.lower() in map(str.lower, there)
    return scores / (apart if is_taken or apart in there else name)


class _Pictures(BaseModel):
    by_digest: dict[str, Picture]


class RunState:
    """Files of fedsim 0.2 have no checksum. Its runs go on, and so they are read unchecked."""

    def __init__(self, cache: Path, run: str, site: str) -> None:
        self._runs, self._own = cache / "runs", f"{run}/{fingerprint(site)[:16]}"
        self.manifest_path = self._entry("manifest.json").path

    def manifest(self) -> Manifest | None:
        return self._entry("manifest.json").record(Manifest, unchecked=True)

    def pictures(self) -> dict[str, Picture]:
        """Of the manifest's cases, by digest. They are apart, as few messages need them."""
        record = self._entry("pictures.json").record(_Pictures)
        return record.by_digest if record else {}

    def save_manifest(self, manifest: Manifest, pictures: Mapping[str, Picture]) -> None:
        own = {digest: pictures[digest] for digest in pictures.keys() & manifest.digests.values()}
        self._entry("pictures.json").save_record(_Pictures(by_digest=own))
        self._entry("manifest.json").save_record(manifest)

    def before_round(self, stage: int, round_number: int) -> "Tensors":
        if round_number == 1:
            return {}
        if (state := self._checkpoint(stage, round_number - 1).tensors(unchecked=True)) is None:
            raise StateLostError(f"The state after round {round_number - 1} is gone or damaged.")
        return state

    def save_round(self, stage: int, round_number: int, state: "Tensors") -> None:
        """The round before stays, as the server may never get our reply and ask again."""
        self._checkpoint(stage, round_number).save_tensors(state)
        self._checkpoint(stage, round_number - 2).path.unlink(missing_ok=True)

    def forget_rounds(self) -> None:
        for checkpoint in (self._runs / self._own).glob("*.safetensors"):
            checkpoint.unlink(missing_ok=True)

    def _checkpoint(self, stage: int, round_number: int) -> Entry:
        return self._entry(f"stage-{stage}-round-{round_number}.safetensors")

    def _entry(self, name: str) -> Entry:
        return Entry(self._runs, f"{self._own}/{name}")
