"""Prediction from pixels, against one pass for each adapter and against the bare ViT."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from pairs import Row, interleaved, ratios
from torch import Tensor

from fedsim.adapters.rank_masked import adapter_deltas
from fedsim.backbone.blocks import BlockDelta, run_block
from fedsim.backbone.loading import load_backbone
from fedsim.backbone.vit import Backbone
from fedsim.methods.base import Contribution, Model
from fedsim.methods.registry import build_method
from fedsim.methods.resolving import resolve_settings
from fedsim.methods.routed.classes import RoutedSettings
from fedsim.statistics.prototypes import cosine
from fedsim.tensors import from_bytes, section
from server.coordination.stages import stage_artefact
from server.embedded import find_journal
from server.planning.plan import Plan
from server.store.workspace import Workspace
from sites.features.preprocessing import preprocess
from sites.imaging import read_scan

_SETTINGS = RoutedSettings()
_MOST_OVER_BARE = {(7, True): 1.35, (50, True): 1.45, (7, False): 1.05, (50, False): 1.15}


def rows(data: Path, workspace: Workspace) -> Iterator[Row]:
    """With the first 7 and the first 50 sites of a run, on a batch that mixes their images."""
    backbone = load_backbone(_SETTINGS.backbone, _SETTINGS.image.size, _SETTINGS.volume)
    journal = find_journal(workspace, workspace.load_finished(None).id)
    plan = Plan.of(journal.load())
    parts = [
        Contribution(
            name,
            name,
            site.taught,
            [site.train[label] for label in site.taught],
            site.training_cases,
            from_bytes(journal.read(stage_artefact(stage))),
        )
        for stage, (name, site) in enumerate(plan.sites.items(), start=1)
    ]
    images = {sites: _batch(data, list(plan.sites)[:sites]) for sites in (7, 50)}
    works = {
        _name(sites, head): _routed(backbone, plan, parts[:sites], images[sites], head=head)
        for sites, head in _MOST_OVER_BARE
    }
    works["bare"] = lambda: backbone.vit((images[7] - backbone.mean) / backbone.std)
    works["each"] = _a_pass_for_each(backbone, parts[:7], images[7])
    with torch.no_grad():
        seconds = interleaved(works)
    for head, least in ((True, 5), (False, 6)):
        speed = ratios(seconds["each"], seconds[_name(7, head)])
        yield Row(f"{_name(7, head)}: speed over one pass for each adapter", speed, at_least=least)
    for key, most in _MOST_OVER_BARE.items():
        times = ratios(seconds[_name(*key)], seconds["bare"])
        yield Row(f"{_name(*key)}: time over the bare ViT's", times, at_most=most)


def _name(sites: int, head: bool) -> str:
    return f"Prediction, {sites} hospitals{'' if head else ', shared head off'}"


def _batch(data: Path, sites: list[str]) -> Tensor:
    files = [sorted((data / name / "images").iterdir()) for name in sites]
    chosen = [files[i % len(sites)][i // len(sites)] for i in range(_SETTINGS.train.batch_size)]
    return torch.stack([preprocess(read_scan(file), _SETTINGS) for file in chosen])


def _routed(
    backbone: Backbone, plan: Plan, parts: list[Contribution], images: Tensor, *, head: bool
) -> Callable[[], object]:
    method = build_method(resolve_settings({"head.enabled": head}), backbone.shape)
    tensors = method.assemble(parts, method.candidates()[:1])
    predict = method.predictor(backbone, Model(plan.scope(len(parts)), tensors))
    return lambda: predict(backbone.encode(images, method.frozen_blocks))


def _a_pass_for_each(
    backbone: Backbone, parts: list[Contribution], images: Tensor
) -> Callable[[], object]:
    """A whole forward pass for each adapter, as in DK-DDIL's release."""
    deltas = [adapter_deltas(section("adapter", p.tensors), _SETTINGS.adapter) for p in parts]
    vit, trunk = backbone.vit, [BlockDelta()] * (backbone.shape.depth - backbone.shape.top_blocks)

    def predict() -> Tensor:
        cosines = []
        for part, own in zip(parts, deltas, strict=True):
            x = vit._pos_embed(vit.patch_embed((images - backbone.mean) / backbone.std))
            for block, delta in zip(vit.blocks, [*trunk, *own], strict=True):
                x = run_block(block, x, delta)
            features = vit.forward_head(vit.norm(x), pre_logits=True)
            cosines.append(cosine(features, part.tensors["prototypes"]))
        return torch.cat(cosines, dim=1).argmax(1)

    return predict
