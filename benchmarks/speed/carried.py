"""The baseline for a whole run: one LoRA on all blocks, carried from site to site.

It has fedsim's splits, size, epochs, batches and class weights, keeps each site's best epoch on
validation cases, and is tested at every site after each. It reads pictures with Pillow and checks
nothing. They are either decoded once and held on the device, or come through a `DataLoader`.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from lora import Lora
from PIL import Image
from sklearn.metrics import recall_score
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset

from fedsim.backbone import batch_size_for, load_backbone
from fedsim.backbone.vit import VitBackbone
from fedsim.cores import usable_cores
from fedsim.methods.dk_ddil.loss import AdaptedSettings

Listed = Sequence[tuple[Path, str, str, str]]
"""Each case's file, label, site and split."""


class _Files(Dataset[Tensor]):
    def __init__(self, files: Sequence[Path], size: int) -> None:
        self._files, self._size = files, size

    def __getitem__(self, index: int) -> Tensor:
        with Image.open(self._files[index]) as image:
            small = image.convert("RGB").resize((self._size,) * 2, Image.Resampling.BICUBIC)
        return torch.from_numpy(np.array(small))


class _Images:
    def __init__(self, cases: Listed, size: int, device: torch.device, *, held: bool) -> None:
        files = _Files([file for file, *_ in cases], size)
        self._device, self._held, self._batches = device, None, list[list[int]]()
        if held:
            with ThreadPoolExecutor(usable_cores()) as readers:
                decoded = readers.map(files.__getitem__, range(len(cases)))
                self._held = torch.stack([*decoded]).to(device)
        self._loader = DataLoader(
            files,
            batch_sampler=self._batches,
            num_workers=usable_cores(),
            persistent_workers=True,
            pin_memory=device.type == "cuda",
            prefetch_factor=4,
        )

    def of(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        self._batches[:] = [batch.tolist() for batch in batches]
        held = self._held
        for each in self._loader if held is None else (held[batch] for batch in batches):
            yield each.to(self._device, non_blocking=True).permute(0, 3, 1, 2) / 255


def run(
    cases: Listed, order: Sequence[str], settings: AdaptedSettings, device: str, *, held: bool
) -> float:
    """Its final balanced accuracy within each site, averaged over the sites."""
    torch.manual_seed(settings.seed)
    backbone = load_backbone(settings.backbone, settings.image.size, settings.volume).to(device)
    assert isinstance(backbone, VitBackbone), "its rivals are plain ViTs"
    classes, train = sorted({label for _, label, *_ in cases}), settings.train
    labels = torch.tensor([classes.index(label) for _, label, *_ in cases])
    images = _Images(cases, settings.image.size, backbone.device, held=held)
    blocks, rank = range(backbone.shape.depth), settings.adapter.max_rank
    model = Lora(backbone, blocks, rank, len(classes), train.patch_share)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def among(*place: str) -> Tensor:
        return torch.tensor([i for i, case in enumerate(cases) if case[2:] == place]).long()

    def balancing(chosen: Tensor) -> Tensor:
        return 1 / torch.bincount(labels[chosen], minlength=len(classes)).clamp(min=1)

    @torch.no_grad()
    def logits(chosen: Tensor) -> Tensor:
        batches = images.of(chosen.split(batch_size_for(backbone)))
        return torch.cat([*map(model.eval(), batches)]).cpu()

    for site in order:
        own, validation = among(site, "train"), among(site, "validation")
        adam, steps = model.optimiser(), -(-len(own) // train.batch_size)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, train.epochs * steps)
        best: Mapping[str, Tensor] = {}
        lowest, weights = torch.inf, balancing(own).to(device)
        for _ in range(train.epochs):
            batches = own[torch.randperm(len(own))].tensor_split(steps)
            model.train()
            for pixels, batch in zip(images.of(batches), batches, strict=True):
                model.step(adam, pixels, labels[batch].to(device, non_blocking=True), weights)
                schedule.step()
            loss = cross_entropy(logits(validation), labels[validation], balancing(validation))
            if loss <= lowest:
                best, lowest = {n: p.detach().clone() for n, p in trained.items()}, float(loss)
        model.load_state_dict(best, strict=False)
        tests = [among(name, "test") for name in order]
        answers = [(labels[test], logits(test).argmax(1)) for test in tests]
    return fmean(recall_score(*pair, labels=pair[0].unique(), average="macro") for pair in answers)
