"""The baseline for a whole run: one LoRA on all blocks, carried from site to site.

It has fedsim's splits, size, epochs and class weights, keeps each site's best epoch on validation
cases, and is tested at every site after each. Images are decoded once and held in memory.
It trains on every patch, as LoRA usually does.
"""

import copy
from collections.abc import Sequence
from pathlib import Path

import torch
from lora import Lora
from sklearn.metrics import recall_score
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedsim.backbone.loading import load_backbone
from fedsim.methods.dk_ddil.loss import AdaptedSettings
from sites.cases.reading import read_case
from sites.catalogue.case import SPLITS
from sites.catalogue.federation import read_federation
from sites.features.preprocessing import preprocess
from sites.gate import admit_site

Split = tuple[Tensor, Tensor]


def run(data: Path, order: Sequence[str], seed: int) -> float:
    """Its final balanced accuracy."""
    settings = AdaptedSettings(seed=seed)
    torch.manual_seed(seed)
    sites, classes = _read(data, settings)
    backbone = load_backbone(settings.backbone, settings.image.size, settings.volume)
    model = Lora(backbone, range(backbone.shape.depth), settings.adapter.max_rank, classes)
    tests = [site["test"] for site in sites.values()]
    for name in order:
        _train(model, sites[name]["train"], sites[name]["validation"], settings)
        answers = torch.cat([_logits(model, images).argmax(1) for images, _ in tests])
    truth = torch.cat([labels for _, labels in tests])
    return float(recall_score(truth, answers, labels=truth.unique(), average="macro"))


def _read(data: Path, settings: AdaptedSettings) -> tuple[dict[str, dict[str, Split]], int]:
    specs = read_federation(data).sites
    manifests = [admit_site(spec, settings).manifest for spec in specs]
    classes = sorted({case.label for manifest in manifests for case in manifest.cases})
    sites: dict[str, dict[str, Split]] = {spec.name: {} for spec in specs}
    for spec, manifest in zip(specs, manifests, strict=True):
        for split in SPLITS:
            cases = manifest.select(split)
            scans = (read_case(spec.path, case, settings.image) for case in cases)
            images = torch.stack([preprocess(scan, settings) for scan in scans])
            sites[spec.name][split] = images, torch.tensor([classes.index(c.label) for c in cases])
    return sites, len(classes)


def _train(model: Lora, train: Split, validation: Split, settings: AdaptedSettings) -> None:
    (images, labels), size, epochs = train, settings.train.batch_size, settings.train.epochs
    adam, steps = model.optimiser(), -(-len(labels) // size)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, epochs * steps)
    best, lowest = {}, torch.inf

    def balancing(among: Tensor) -> Tensor:
        return 1 / torch.bincount(among, minlength=model.head.out_features).clamp(min=1)

    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).tensor_split(steps):
            model.step(adam, images[batch], labels[batch], balancing(labels))
            schedule.step()
        loss = cross_entropy(_logits(model, validation[0]), validation[1], balancing(validation[1]))
        if loss <= lowest:
            trained = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
            best, lowest = copy.deepcopy(trained), float(loss)
    model.load_state_dict(best, strict=False)


@torch.no_grad()
def _logits(model: Lora, images: Tensor) -> Tensor:
    return torch.cat([model(batch) for batch in images.split(32)])
