"""The frozen pass against the bare model's, and training steps against PEFT's on the same blocks.

Images are in the device's memory already, and both sides train on all patches.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from lora import Lora
from pairs import Bench, Row, interleaved, ratios
from torch import Tensor

from fedsim.adapters.expert import new_expert
from fedsim.backbone import Cases, batch_size_for, load_backbone
from fedsim.backbone.vit import VitBackbone
from fedsim.methods.dk_ddil.loss import AdapterLoss
from fedsim.methods.resolving import resolve_settings
from fedsim.methods.routed.classes import RoutedSettings
from fedsim.statistics.prototypes import Memory
from fedsim.tensors import prefixed
from fedsim.training.loop import Lesson, fit

_CLASSES, _STEPS = 3, 20


def rows(bench: Bench) -> Iterator[Row]:
    yield from _rows(bench, "Tiny backbone", {"backbone.name": str(bench.tiny)}, _STEPS)
    yield from _rows(bench, "Real backbone", bench.real, _STEPS if bench.on_gpu else 1)


def _rows(bench: Bench, title: str, values: dict[str, object], steps: int) -> Iterator[Row]:
    settings = resolve_settings(values | {"train.patch_share": 1.0})
    assert isinstance(settings, RoutedSettings)
    side, size = settings.image.size, settings.train.batch_size
    backbone = load_backbone(settings.backbone, side, settings.volume).to(bench.device)
    assert isinstance(backbone, VitBackbone), "its rivals are plain ViTs"
    many = torch.rand(batch_size_for(backbone), 3, side, side, device=bench.device)
    images = torch.rand(steps * size, 3, side, side, device=bench.device)
    labels, shape = torch.arange(len(images)) % _CLASSES, backbone.shape
    blocks = range(shape.depth - shape.top_blocks, shape.depth)
    lora = Lora(backbone, blocks, settings.adapter.max_rank, _CLASSES)
    adam, pairs = lora.optimiser(), (images.split(size), labels.to(bench.device).split(size))
    frozen = backbone.encode(images)
    uncached = Cases(labels, lambda chosen: backbone.encode(images[chosen], blocks=0))

    def peft() -> None:
        for batch in zip(*pairs, strict=True):
            lora.step(adam, *batch, None)

    seconds = interleaved(
        {
            "bare": partial(_bare, backbone, many),
            "frozen": lambda: [
                field.half() for field in backbone.encode(many)._replace(pixels=many[:0])
            ],
            "peft": peft,
            "cached": _round(settings, backbone, Cases(labels, frozen.select)),
            "uncached": _round(settings, backbone, uncached),
        }
    )
    real = title.startswith("Real")
    for ours, theirs, measure, least in (
        ("frozen", "bare", "the frozen pass: speed over the bare model's", 0.8),
        ("cached", "peft", "a training step: speed over PEFT's", 1),
        ("uncached", "peft", "the same without cached features", None),
    ):
        yield Row(
            f"{title}, {measure}", ratios(seconds[theirs], seconds[ours]), least if real else None
        )


@torch.no_grad()
def _bare(backbone: VitBackbone, images: Tensor) -> object:
    with torch.autocast(images.device.type, torch.bfloat16, enabled=backbone.in_bfloat16):
        return backbone.vit((images - backbone.mean) / backbone.std)


def _round(settings: RoutedSettings, backbone: VitBackbone, cases: Cases) -> Callable[[], object]:
    """One pass over the cases, with all that a round does before and after it but validating."""
    shape, generator = backbone.shape, torch.Generator()
    memory = Memory(torch.randn(_CLASSES, shape.width), torch.arange(_CLASSES))
    sent = prefixed("adapter", new_expert(shape, settings, generator))
    sent |= prefixed("memory", memory._asdict())
    none = cases.subset(cases.labels[:0])
    lesson = Lesson(backbone, cases, none, sent, {}, settings.train, [(0, 1)], False, generator)
    return partial(fit, AdapterLoss(settings, lesson, (1, _CLASSES)).objective(), lesson)
