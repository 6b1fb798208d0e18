"""A site's cases as tensors: what the manifest lists, read through the caches on its disk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fedsim.backbone import Cases, Clip, Frozen
from fedsim.errors import InputError
from fedsim.fingerprints import fingerprint
from fedsim.settings.sections import Settings
from fedsim.tensors import Tensors, from_bytes, to_bytes
from sites.cache.entry import Entry
from sites.cases.manifest import Manifest
from sites.cases.masks.legend import read_mask
from sites.cases.reading import mask_fingerprint
from sites.catalogue.case import Case
from sites.errors import DataChangedError
from sites.features.frozen import FeatureCache, Source
from sites.features.preprocessing import Geometry, preprocess, preprocessing_fingerprint


@dataclass(frozen=True)
class Dataset:
    root: Path
    manifest: Manifest
    features: FeatureCache
    folder: Path
    """Keeps what is derived from a case besides its features."""
    settings: Settings

    def cases(self, chosen: Sequence[Case], classes: list[str]) -> Cases:
        """Labelled by their place in `classes`. Other structures are 0: none of these."""
        sources = [self._source(case) for case in chosen]
        self.features.fill(sources)

        def features(indices: list[int]) -> Frozen:
            return self.features.load([sources[index] for index in indices])

        if self.manifest.masks is None:
            labels = [classes.index(case.label) for case in chosen]
            return Cases(torch.tensor(labels, dtype=torch.long), features)

        def dense(name: str, indices: list[int]) -> Tensor:
            return torch.stack([self._dense(chosen[index], classes)[name] for index in indices])

        def load(indices: list[int]) -> Frozen:
            frozen = features(indices)
            return frozen._replace(pixels=dense("pixels", indices).to(frozen.tokens))

        blank = torch.zeros(len(chosen), dtype=torch.long)
        return Cases(blank, load, lambda indices: dense("mask", indices).long())

    def truth(self, case: Case, classes: list[str]) -> tuple[Tensor, Geometry]:
        """A mask at its image's own resolution, and the way there from the backbone's input."""
        geometry = Geometry(*self._dense(case, classes)["geometry"].tolist())
        return self._mask(case, classes), geometry

    def spacing(self, case: Case) -> tuple[float, ...] | None:
        """Millimetres along each axis of `truth`, if the image's file says."""

        def compute() -> Tensors:
            scan = self.features.scan(self._source(case))
            # A NIfTI header cannot leave it out, so a mere picture saved as one says 1.
            unsaid = scan.format == "NIfTI" and scan.spacing == (1, 1)
            return {"spacing": torch.tensor([0.0] if unsaid else scan.spacing or [0.0])}

        try:
            steps = self._cached(case, "spacing", compute)["spacing"]
        except DataChangedError:  # A stored run may have outlived its images.
            return None
        return tuple(steps.tolist()) if steps.all() else None

    def clip_embeddings(self, chosen: Sequence[Case], clip: Clip) -> Tensor:
        """[n, width], on the CPU."""
        image = self.settings.image.model_copy(update={"size": clip.size})
        settings = self.settings.model_copy(update={"image": image})

        def embedding(case: Case) -> Tensor:
            def compute() -> Tensors:
                pixels = preprocess(self.features.scan(self._source(case)), settings)
                return {"embedding": clip.embed_images(pixels[None])[0]}

            return self._cached(case, clip.shape.weights, compute)["embedding"]

        return torch.stack([embedding(case) for case in chosen])

    def _dense(self, case: Case, classes: list[str]) -> Tensors:
        def compute() -> Tensors:
            scan = self.features.scan(self._source(case))
            geometry = Geometry.of(scan, self.settings)
            return {
                "pixels": preprocess(scan, self.settings).half(),
                "mask": geometry.fit_mask(self._mask(case, classes)),
                "geometry": torch.tensor([geometry.shape, geometry.box, geometry.size]),
            }

        masks = self.manifest.masks
        key = masks and (masks.digests[case.file], masks.legend.model_dump(), classes)
        return self._cached(case, key, compute)

    def _mask(self, case: Case, classes: list[str]) -> Tensor:
        masks = self.manifest.masks
        try:
            if not masks or mask_fingerprint(self.root, case) != masks.digests[case.file]:
                raise InputError(f"{self.root / case.mask} has changed since the run began.")
            mask = read_mask(self.root, case, masks.legend, classes, self.settings.image)
        except InputError as error:
            raise DataChangedError(str(error)) from error
        return torch.from_numpy(mask)

    def _cached(self, case: Case, key: object, compute: Callable[[], Tensors]) -> Tensors:
        digest = self.manifest.digests[case.file]
        name = fingerprint(digest, preprocessing_fingerprint(self.settings), key)
        entry = Entry(self.folder, f"{name[:2]}/{name}.safetensors")
        if (tensors := entry.tensors()) is not None:
            return tensors
        try:
            tensors = compute()
        except DataChangedError:
            # What fedsim 0.2 kept has no checksum, and must do where the image is gone.
            if self.settings.image.version > 1 or not (tensors := entry.tensors(unchecked=True)):
                raise
            return tensors
        entry.save_tensors(tensors, durable=False)
        return from_bytes(to_bytes(tensors))

    def _source(self, case: Case) -> Source:
        return Source(case, self.manifest.digests[case.file], self.manifest.is_volume)
