"""A site's cases as tensors: what the manifest lists, read through the caches on its disk."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from fedsim.backbone import Cases, Clip, Frozen
from fedsim.errors import InputError
from fedsim.fingerprints import fingerprint
from fedsim.settings.sections import Settings
from fedsim.tensors import Tensors
from sites.cache.entry import Entry
from sites.cases.manifest import Manifest
from sites.cases.masks.legend import read_mask
from sites.cases.reading import mask_fingerprint
from sites.catalogue.case import Case
from sites.catalogue.values.findings import states_in
from sites.errors import DataChangedError
from sites.features.frozen import FeatureCache, Source
from sites.features.preprocessing import Geometry, preprocess, preprocessing_fingerprint
from sites.features.resident import resident_with
from sites.features.store import Recipe, Store

_CPU = torch.device("cpu")
Truth = tuple[Tensor, Geometry, tuple[float, ...] | None]


@dataclass(frozen=True)
class Dataset:
    root: Path
    manifest: Manifest
    features: FeatureCache
    settings: Settings
    has_taught: bool = False
    """If so, no training image is read unless it is asked for."""

    def cases(self, chosen: Sequence[Case], classes: list[str]) -> Cases:
        """Labelled by their place in `classes`. Other structures are 0: none of these."""

        def everyone() -> list[Source | None]:
            done = {*self.manifest.select("train")} - {*chosen} if self.has_taught else set()
            return [None if case in done else self._source(case) for case in self.manifest.cases]

        features = self.features.loader([*map(self._source, chosen)], everyone)
        if self.manifest.masks is None:
            at_once = self.features.store(is_volume=self.manifest.is_volume).recipe.batch_size
            return Cases(self._labels(chosen, classes), features, at_once=at_once)
        dense = self._dense(classes)
        pixels = dense.loader(chosen, ["pixels"], self.features.backbone.device)
        masks = dense.loader(chosen, ["mask"], _CPU)

        def load(indices: list[int]) -> Frozen:
            return features(indices)._replace(pixels=pixels(indices)["pixels"].float())

        # A decoder takes far more memory than the backbone, so the size of a step serves for all.
        blank, at_once = torch.zeros(len(chosen), dtype=torch.long), self.settings.train.batch_size
        return Cases(blank, load, lambda indices: masks(indices)["mask"].long(), at_once=at_once)

    def truths(self, chosen: Sequence[Case], classes: list[str]) -> Iterator[Truth]:
        """Each mask at its image's own resolution, the way there from the backbone's input, and
        the millimetres along each of its axes, if the image's file says."""
        load = self._dense(classes).loader(chosen, ["geometry", "spacing"], _CPU)
        for place, case in enumerate(chosen):
            row = {name: rows[0].tolist() for name, rows in load([place]).items()}
            spacing = tuple(row["spacing"]) if all(row["spacing"]) else None
            yield self._mask(case, classes), Geometry(*row["geometry"]), spacing

    def clip_embeddings(self, chosen: Sequence[Case], clip: Clip) -> Tensor:
        """[n, width], on the CPU."""
        image = self.settings.image.model_copy(update={"size": clip.size})
        settings, weights = self.settings.model_copy(update={"image": image}), clip.shape.weights
        recipe = Recipe[Case](
            name=self._name(weights),
            key=lambda case: self._source(case).key,
            prepare=lambda case: {
                "rgb": preprocess(self.features.scan(self._source(case)), settings)
            },
            older=partial(self._older, key=weights),
            rescue=self._rescue,
            finish=lambda batch: {"embedding": clip.embed_images(batch["rgb"]).cpu()},
        )
        load = self._store(recipe).loader(chosen, ["embedding"], _CPU)
        return load(range(len(chosen)))["embedding"]

    def _labels(self, chosen: Sequence[Case], classes: list[str]) -> Tensor:
        if not self.manifest.has_findings:
            return torch.tensor([classes.index(case.label) for case in chosen], dtype=torch.long)
        known = (states_in(case.label) for case in chosen)
        rows = [[int(own.get(name, -1)) for name in classes] for own in known]
        return torch.tensor(rows, dtype=torch.long).view(len(chosen), len(classes))

    def _dense(self, classes: list[str]) -> Store[Case]:
        """What a decoder needs besides the features."""
        masks = self.manifest.masks
        assert masks is not None, "only segmentation asks"
        legend = masks.legend.model_dump()

        def prepare(case: Case) -> Tensors:
            scan = self.features.scan(self._source(case))
            geometry = Geometry.of(scan, self.settings)
            # A volume's header cannot leave it out, so a mere picture saved as one says 1.
            spacing = None if scan.affine is not None and scan.spacing == (1, 1) else scan.spacing
            if spacing and scan.is_volume and scan.affine is not None:
                # A tilted gantry's slices lie closer together than the step from one to the next.
                straight = abs(torch.tensor(scan.affine[:3, :3]).det().item()) / math.prod(spacing)
                at = spacing.index(max(spacing))
                spacing = (*spacing[:at], spacing[at] * straight, *spacing[at + 1 :])
            return {
                "pixels": preprocess(scan, self.settings).half(),
                "mask": geometry.fit_mask(self._mask(case, classes)),
                "geometry": torch.tensor([geometry.shape, geometry.box, geometry.size]),
                "spacing": torch.tensor(spacing or [0] * len(geometry.size), dtype=torch.float32),
            }

        def older(case: Case) -> Entry:
            legends = legend, {name: legend[name] for name in ("names", "soft")}  # 0.2 had no more.
            one, other = (
                self._older(case, (masks.digests[case.file], each, classes)) for each in legends
            )
            return one if one.path.exists() else other

        def rescue(case: Case, entry: Entry, error: DataChangedError) -> Tensors:
            row = self._rescue(case, entry, error)
            spacing = (self._older(case, "spacing").tensors() or {}).get("spacing", torch.zeros(1))
            return row | {"spacing": spacing.float().expand(row["geometry"].shape[1])}

        def key(case: Case) -> str:
            return fingerprint(self.manifest.digests[case.file], masks.digests[case.file])

        return self._store(Recipe(self._name(legend, classes), key, prepare, older, rescue))

    def _mask(self, case: Case, classes: list[str]) -> Tensor:
        masks = self.manifest.masks
        try:
            if not masks or mask_fingerprint(self.root, case) != masks.digests[case.file]:
                raise InputError(f"{self.root / case.mask} has changed since the run began.")
            mask = read_mask(self.root, case, masks.legend, classes, self.settings.image)
        except InputError as error:
            raise DataChangedError(str(error)) from error
        return torch.from_numpy(mask)

    def _name(self, *parts: object) -> str:
        own = preprocessing_fingerprint(self.settings), self.manifest.is_volume
        return fingerprint(*own, *parts)[:16]

    def _store(self, recipe: Recipe[Case]) -> Store[Case]:
        return Store(self.features.folder, resident_with(self.features.backbone), recipe)

    def _older(self, case: Case, key: object) -> Entry:
        digest = self.manifest.digests[case.file]
        name = fingerprint(digest, preprocessing_fingerprint(self.settings), key)
        return Entry(self.features.folder / "derived", f"{name[:2]}/{name}.safetensors")

    def _rescue(self, _case: Case, entry: Entry, error: DataChangedError) -> Tensors:
        """A stored run may outlive its images. Those of 0.2 kept a file for each, unchecked."""
        if (tensors := entry.tensors(unchecked=self.settings.image.version == 1)) is None:
            raise error
        return tensors

    def _source(self, case: Case) -> Source:
        own = self.manifest
        return Source(case, own.digests[case.file], own.is_volume, own.regions.get(case.file, ""))
