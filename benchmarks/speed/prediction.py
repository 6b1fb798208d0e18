"""Prediction: from files against decoding them, and from pixels against the bare ViT."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from hospitals import any_scanner
from pairs import Bench, Row, interleaved, ratios
from torch import Tensor
from torch.nn.functional import interpolate

import fedsim
from fedsim.adapters.rank_masked import adapter_deltas, new_adapter
from fedsim.backbone import BlockDelta, Frozen, batch_size_for, load_backbone
from fedsim.backbone.blocks import run_block
from fedsim.backbone.vit import VitBackbone
from fedsim.heads.router import Router
from fedsim.heads.shared import Head
from fedsim.io.export import Export
from fedsim.methods.base import Contribution, Model
from fedsim.methods.registry import build_method
from fedsim.methods.resolving import resolve_settings
from fedsim.methods.routed.classes import RoutedSettings
from fedsim.protocol import Scope
from fedsim.statistics.moments import as_reply, measure
from fedsim.statistics.prototypes import cosine
from fedsim.tensors import moved, prefixed, section
from server.reporting.export import write_export
from server.store import Workspace
from sites.catalogue.federation import read_federation
from sites.catalogue.survey import list_cases
from sites.demos.lesions import CLASSES, Scanner, draw, patients_lesion
from sites.features.preprocessing import preprocess
from sites.imaging import read_scan
from sites.imaging.limits import decode_each

_SETTINGS = RoutedSettings()
_FEW, _MANY = 7, 50
_CLASSES, _OF_EACH_CLASS = list(CLASSES)[:3], 2
_MOST_FILES = 512


def rows(bench: Bench) -> Iterator[Row]:
    yield from _from_files(bench)
    with torch.no_grad():
        yield from _from_pixels(bench)


def _from_files(bench: Bench) -> Iterator[Row]:
    """`load_model(...).predict`, with the model of a run of one epoch on the tiny backbone.

    Decoding is `read_scan` and nothing else, on the threads on which prediction calls it: a file's
    pixels at their own size, which are then dropped.
    """
    runs, folder = bench.folder / "runs", bench.folder / "model"
    settings = {"backbone.name": str(bench.tiny), "image.size": 168, "train.epochs": 1}
    cache = bench.folder / "cache"
    fedsim.simulate(bench.data, settings=settings, device=bench.device, workspace=runs, cache=cache)
    write_export(Workspace(runs), None, folder)
    model = fedsim.load_model(folder, backbone=bench.tiny, device=bench.device)
    taught = Export.read(folder).settings
    sites = read_federation(bench.data).sites
    files = [site.path / case.file for site in sites for case in list_cases(site)]
    files = files[:: -(-len(files) // _MOST_FILES)]

    def on_each(work: Callable[[Path], object]) -> Callable[[], object]:
        return lambda: sum(decode_each(files, lambda file: work(file) is not None))

    def predict() -> None:
        if errors := [row["error"] for row in model.predict(files) if row["error"]]:
            raise RuntimeError(errors[0])

    resized = on_each(lambda file: preprocess(read_scan(file), taught))
    seconds = interleaved({"decode": on_each(read_scan), "resize": resized, "predict": predict})
    name, times = "Prediction from files, tiny backbone", seconds["predict"]
    yield Row(f"{name}: time over decoding them", ratios(times, seconds["decode"]), at_most=1.5)
    yield Row(f"{name}: time over decoding and resizing them", ratios(times, seconds["resize"]))
    yield Row(f"{name}: images a second", [len(files) / each for each in times])


def _from_pixels(bench: Bench) -> Iterator[Row]:
    """On a batch that takes its images from each hospital in turn, against timm's own pass."""
    size = _SETTINGS.image.size if bench.device == "cpu" else 224
    chosen = _SETTINGS.backbone.model_copy(update={"name": bench.backbone})
    backbone = load_backbone(chosen, size, _SETTINGS.volume).to(bench.device)
    assert isinstance(backbone, VitBackbone), "its rivals are plain ViTs"
    rng = np.random.default_rng(0)
    scanners = [any_scanner(rng) for _ in range(_MANY)]
    parts = [_hospital(backbone, stage, own, rng) for stage, own in enumerate(scanners, start=1)]
    places = range(batch_size_for(backbone))
    few, many = (_images(backbone, [scanners[i % n] for i in places], rng) for n in (_FEW, _MANY))

    def bare() -> object:
        with _precision(backbone):
            return backbone.vit((few - backbone.mean) / backbone.std)

    routed = {_FEW: _routed(backbone, parts[:_FEW]), _MANY: _routed(backbone, parts)}
    headless, each = _routed(backbone, parts, head=False), _a_pass_for_each(backbone, parts[:_FEW])
    works = {
        f"Prediction, {_FEW} hospitals": (lambda: routed[_FEW](few), 1.25),
        f"Prediction, {_MANY} hospitals": (lambda: routed[_MANY](many), 1.25),
        f"Prediction, {_MANY} hospitals, shared head off": (lambda: headless(many), 1.05),
    }
    seconds = interleaved({"bare": bare} | {name: work for name, (work, _) in works.items()})
    for name, (_, most) in works.items():
        times = ratios(seconds[name], seconds["bare"])
        yield Row(f"{name}: time over the bare ViT's", times, at_most=most)

    some = few[: max(1, len(few) // 4)]  # Seven passes over them all would take too long.
    seconds = interleaved({"each": lambda: each(some), "one": lambda: routed[_FEW](some)})
    speed = ratios(seconds["each"], seconds["one"])
    name = f"Prediction, {_FEW} hospitals: speed over one pass for each adapter"
    yield Row(name, speed, at_least=5)


def _images(backbone: VitBackbone, scanners: list[Scanner], rng: np.random.Generator) -> Tensor:
    """A new synthetic image from each, as the backbone's input."""
    lesions = (patients_lesion(_CLASSES[i % len(_CLASSES)], rng) for i in range(len(scanners)))
    pictures = [draw(*pair, rng)[0] for pair in zip(lesions, scanners, strict=True)]
    pixels = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 255
    resized = interpolate(pixels, backbone.vit.patch_embed.img_size, mode="bicubic")
    return resized.clamp(0, 1).contiguous().to(backbone.device)


def _hospital(
    backbone: VitBackbone, stage: int, scanner: Scanner, rng: np.random.Generator
) -> Contribution:
    """Untrained. Only the routing bears on the time, so only the router's statistics are real.

    The adapter, with every rank on, and the head's statistics are random.
    """
    shape, generator = backbone.shape, torch.Generator().manual_seed(stage)
    labels = torch.arange(len(_CLASSES)).repeat(_OF_EACH_CLASS)
    router, images = (
        Router(_SETTINGS.router, shape),
        _images(backbone, [scanner] * len(labels), rng),
    )
    styles = router.style(backbone.encode(images, router.block)).cpu()
    adapter = new_adapter(shape, _SETTINGS.adapter, generator)
    adapter["A"].normal_(std=0.02, generator=generator)
    tensors = prefixed("adapter", adapter)
    tensors |= prefixed("router", as_reply(measure(styles, torch.zeros_like(labels), 1)))
    tensors["prototypes"] = torch.randn(len(_CLASSES), shape.width, generator=generator)
    for name, width in Head(_SETTINGS.head, shape).parts.items():
        features = torch.randn(len(labels), width, generator=generator)
        tensors |= prefixed(name, as_reply(measure(features, labels, len(_CLASSES))))
    name, counts = f"site-{stage}", [_OF_EACH_CLASS] * len(_CLASSES)
    return Contribution(name, name, _CLASSES, counts, len(labels), tensors, stage)


def _routed(
    backbone: VitBackbone, parts: list[Contribution], *, head: bool = True
) -> Callable[[Tensor], object]:
    method = build_method(resolve_settings({"head.enabled": head}), backbone.shape)
    sites = [part.site for part in parts]
    scope = Scope(sites=sites, groups=sites, classes=_CLASSES)
    model = Model(scope, method.assemble(parts, method.candidates()[:1]))
    predict = method.predictor(backbone, model)

    def answer(images: Tensor) -> Tensor:
        """As `TrainedModel.predict` does, with its rounding to half precision."""
        frozen = backbone.encode(images, method.frozen_blocks, method.styled_blocks)
        frozen = frozen._replace(pixels=frozen.final[:, :0])
        return predict(Frozen(*(field.half().float() for field in frozen))).probabilities.cpu()

    return answer


def _a_pass_for_each(
    backbone: VitBackbone, parts: list[Contribution]
) -> Callable[[Tensor], object]:
    """A whole forward pass for each adapter, as in DK-DDIL's release."""
    experts = [moved(part.tensors, backbone.device) for part in parts]
    deltas = [adapter_deltas(section("adapter", own), _SETTINGS.adapter) for own in experts]
    vit, trunk = backbone.vit, [BlockDelta()] * (backbone.shape.depth - backbone.shape.top_blocks)

    def predict(images: Tensor) -> Tensor:
        cosines = []
        for expert, own in zip(experts, deltas, strict=True):
            with _precision(backbone):
                x = vit._pos_embed(vit.patch_embed((images - backbone.mean) / backbone.std))
                for block, delta in zip(vit.blocks, [*trunk, *own], strict=True):
                    x = run_block(block, x, delta)
                features = vit.forward_head(vit.norm(x), pre_logits=True)
            cosines.append(cosine(features.float(), expert["prototypes"]))
        return torch.cat(cosines, dim=1).argmax(1)

    return predict


def _precision(backbone: VitBackbone) -> torch.autocast:
    return torch.autocast(backbone.device.type, torch.bfloat16, enabled=backbone.in_bfloat16)
