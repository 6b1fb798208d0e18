"""Frozen features, computed once and kept on the site's disk in half precision.

They are found by the fingerprints of the weights, the preprocessing and the case's content.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from fedsim.backbone import Backbone, Frozen, batch_size_for, upload
from fedsim.errors import InputError
from fedsim.fingerprints import fingerprint
from fedsim.settings.sections import Settings
from fedsim.tensors import Tensors
from sites.cache.entry import Entry
from sites.cases.reading import case_fingerprint, feature_key, region_fingerprint, reread_case
from sites.catalogue.case import Case
from sites.errors import DataChangedError
from sites.features.preprocessing import preprocess, preprocessing_fingerprint
from sites.features.resident import resident_with
from sites.features.store import Recipe, Store
from sites.imaging import Scan

_ALWAYS = ("tokens", "style", "final")
_KEPT = (*_ALWAYS, "summaries")


class Source(NamedTuple):
    case: Case
    digest: str
    is_volume: bool
    region: str = ""

    @property
    def key(self) -> str:
        return feature_key(self.digest, self.region)


class FeatureCache:
    def __init__(self, folder: Path, root: Path, backbone: Backbone, settings: Settings) -> None:
        """Keeps in `folder` the features of cases whose files lie under `root`."""
        self.folder, self.backbone, self._root, self._settings = folder, backbone, root, settings
        parts = backbone.fingerprint, backbone.shape.top_blocks, preprocessing_fingerprint(settings)
        key = fingerprint(*parts, "bfloat16") if backbone.in_bfloat16 else fingerprint(*parts)
        self._key, self._wanted = key[:16], _KEPT if settings.reads_summaries else _ALWAYS
        self._stores: dict[bool, Store[Source]] = {}

    def loader(
        self, sources: Sequence[Source], among: Callable[[], Sequence[Source | None]] | None = None
    ) -> Callable[[Sequence[int]], Frozen]:
        """From places in `sources` to their features. `among` gives all of the site's."""
        store = self.store(is_volume=any(source.is_volume for source in sources[:1]))
        rows = store.loader(sources, self._wanted, self.backbone.device, among)

        def load(places: Sequence[int]) -> Frozen:
            fields = {name: field.float() for name, field in rows(places).items()}
            return Frozen(**dict.fromkeys(Frozen._fields, fields["final"][:, :0]) | fields)

        return load

    def store(self, *, is_volume: bool) -> Store[Source]:
        if is_volume not in self._stores:
            recipe = Recipe[Source](
                name=f"{self._key}-{'3d' if is_volume else '2d'}",
                key=lambda source: source.key,
                prepare=lambda source: self.input_of(self.scan(source)),
                older=self._older,
                rescue=self._rescue,
                finish=self._encode,
                batch_size=batch_size_for(self.backbone, is_volume=is_volume),
            )
            self._stores[is_volume] = Store(self.folder, resident_with(self.backbone), recipe)
        return self._stores[is_volume]

    def scan(self, source: Source) -> Scan:
        """The case's image, if it is still the one that the run began with."""
        try:
            if case_fingerprint(self._root, source.case) != source.digest:
                raise InputError(
                    f"{self._root / source.case.file} has changed since the run began."
                )
            if region_fingerprint(self._root, source.case) != source.region:
                raise InputError(
                    f"The region of {self._root / source.case.file} has changed since the run "
                    "began."
                )
            return reread_case(self._root, source.case, self._settings.image)
        except InputError as error:
            raise DataChangedError(str(error)) from error

    def input_of(self, scan: Scan) -> Tensors:
        return {"pixels": preprocess(scan, self._settings)}

    def _encode(self, batch: Tensors) -> Tensors:
        frozen = self.backbone.encode(upload(batch["pixels"], self.backbone.device))
        fields = {name: getattr(frozen, name).half().cpu() for name in _KEPT}
        if not all(field.isfinite().all() for field in fields.values()):
            raise FloatingPointError("the backbone's features are not finite")
        return fields

    def _older(self, source: Source) -> Entry:
        file = f"{source.digest}.{'3d' if source.is_volume else '2d'}.safetensors"
        return Entry(self.folder, f"{self._key}/{source.digest[:2]}/{file}")

    def _rescue(self, source: Source, entry: Entry, error: DataChangedError) -> Tensors:
        """A stored run may outlive its images. Those of 0.2 kept a file for each, unchecked."""
        old = entry.tensors(unchecked=self._settings.image.version == 1)
        if old is None or not old.keys() >= {*self._wanted} or not _plausible(old):
            raise DataChangedError(
                f"The cached features of {source.case.file} are missing or damaged, and cannot be "
                f"computed again: {error}"
            ) from error
        return old


def _plausible(tensors: Tensors) -> bool:
    """No backbone gives a token of zeros, and a failing disk often does."""
    sound = (field.isfinite().all() and field.any(-1).all() for field in tensors.values())
    return all(sound)
