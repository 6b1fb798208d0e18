"""A training step against PEFT's, and the top's training against plain matrix products."""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch
from lora import Lora
from pairs import SHORT_REPEATS, Bench, Row, interleaved, measured, ratios
from torch.utils.flop_counter import FlopCounterMode

from fedsim.adapters.expert import new_expert
from fedsim.backbone.cases import Cases
from fedsim.backbone.loading import load_backbone
from fedsim.methods.dk_ddil.loss import AdaptedSettings, AdapterLoss
from fedsim.methods.resolving import resolve_settings
from fedsim.statistics.prototypes import Memory
from fedsim.tensors import prefixed
from fedsim.training.loop import Lesson, fit

_SETTINGS = AdaptedSettings()  # With all patches, so that a step does the same work as PEFT's.
_CLASSES, _PRODUCTS = 3, 20


def rows(_bench: Bench) -> Iterator[Row]:
    size = _SETTINGS.train.batch_size
    # The shapes of the largest product in a block of the default backbone.
    left, right = torch.randn(size * 65, 384), torch.randn(384, 1536)
    works = {name: step(name) for name in ("peft", "uncached", "cached", "default")}
    works["products"] = lambda: [torch.mm(left, right).shape for _ in range(_PRODUCTS)]
    seconds = interleaved(works)
    speed = ratios(seconds["peft"], seconds["uncached"])
    yield Row("A training step without the cache: images a second over PEFT's", speed, at_least=1.1)
    peaks = [
        [measured(__file__, name).peak_megabytes for name in ("uncached", "peft")]
        for _ in range(SHORT_REPEATS)
    ]
    yield Row("The same: peak memory over PEFT's", [a / b for a, b in peaks], at_most=1)
    for name, patches in (("cached", "all"), ("default", "half the")):
        work = _operations(works[name]) / _operations(works["products"])
        shares = [work * ratio for ratio in ratios(seconds["products"], seconds[name])]
        measure = f"The top's training, {patches} patches: share of the matrix-product rate"
        yield Row(measure, shares, at_least=0.7)


def step(kind: str) -> Callable[[], object]:
    """A round of one optimiser step on one batch, with the same blocks and rank."""
    settings, side, size = _SETTINGS, _SETTINGS.image.size, _SETTINGS.train.batch_size
    backbone = load_backbone(settings.backbone, side, settings.volume)
    shape, generator = backbone.shape, torch.Generator()
    images, labels = torch.rand(size, 3, side, side), torch.arange(size) % _CLASSES
    if kind == "peft":
        blocks = range(shape.depth - shape.top_blocks, shape.depth)
        lora = Lora(backbone, blocks, settings.adapter.max_rank, _CLASSES)
        del backbone
        return partial(lora.step, lora.optimiser(), images, labels, None)
    if kind == "default":
        settings = settings.model_copy(update={"train": resolve_settings({}).train})
    if kind != "uncached":
        cases = Cases(labels, backbone.encode(images).select)
    else:
        cases = Cases(labels, lambda chosen: backbone.encode(images[chosen], blocks=0))
    memory = Memory(torch.randn(_CLASSES, shape.width), torch.arange(_CLASSES))
    sent = prefixed("adapter", new_expert(shape, settings, generator))
    sent |= prefixed("memory", memory._asdict())
    none = cases.subset(labels[:0])
    lesson = Lesson(backbone, cases, none, sent, {}, settings.train, [(0, 1)], False, generator)
    return partial(
        fit,
        AdapterLoss(settings, lesson, (1, int(lesson.cases.labels.max()) + 1)).objective(),
        lesson,
    )


def _operations(work: Callable[[], object]) -> int:
    with FlopCounterMode(display=False) as counter:
        work()
    return int(counter.get_total_flops())


if __name__ == "__main__":
    train = step(sys.argv[1])
    for _ in range(3):
        train()
