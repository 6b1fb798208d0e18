"""Make an exported model's ONNX file, and refuse one that does not answer as `predict` does."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from fedsim.errors import InputError
from fedsim.io.export import CARD, Export
from fedsim.io.files import write_atomically
from fedsim.methods.registry import method_name
from sites.inference.inputs import find_inputs
from sites.inference.portable.description import described, input_shape
from sites.inference.trained import TrainedModel

FILE = "model.onnx"
TOLERANCE = 1e-4
_LOOSELY = 0.01
"""For the outputs beside the probabilities. A router is far steeper than a head."""
_AT_ONCE = 3
_LARGEST = 2**31 - 2**26
"""Bytes of weights that leave room for the graph in one protobuf message."""
_INSTEAD = "Export it in fedsim's own format, and use it through fedsim."
_ON_THE_CARD = f"""
## ONNX

`{FILE}` is the whole model as one graph, for programs without fedsim. Its metadata says how to
prepare an image. It checks no input: it also answers for a blank image, or one of another kind.
"""

Say = Callable[[str], None]


@dataclass(frozen=True)
class Graph:
    content: bytes
    difference: float
    """The largest that was found between ONNX Runtime's probabilities and `predict`'s."""
    made_up: int
    given: int
    """How many images of each kind that is over."""
    warning: str | None

    def write(self, folder: Path) -> None:
        """Into the folder of its model, whose card then tells of it."""
        try:
            card = (folder / CARD).read_text(encoding="utf-8") if (folder / CARD).exists() else ""
            card = card.replace("weights are not in this folder", f"weights are in `{FILE}`")
            card += "" if _ON_THE_CARD in card else _ON_THE_CARD
            write_atomically(folder / FILE, self.content)
            write_atomically(folder / CARD, card.encode())
        except OSError as error:
            raise InputError(
                f"Cannot write {folder / FILE}: {error.strerror}. Use another folder."
            ) from error

    def summary(self, folder: Path) -> str:
        images = f"{self.made_up} made-up images" + f" and {self.given} of yours" * bool(self.given)
        return (
            f"{folder / FILE} runs without fedsim. On {images}, ONNX Runtime's probabilities "
            f"differ from fedsim's by up to {self.difference:.1e}. {self.warning or ''}"
        ).strip()


def add_to(folder: Path, backbone: Path | None, check_on: Sequence[Path], say: Say) -> Graph:
    """For a model that was exported or finished before."""
    export = Export.read(folder)
    if (folder / FILE).exists():
        raise InputError(f"{folder / FILE} exists already. Remove it to make it anew.")
    graph = convert(export, backbone, check_on, say)
    graph.write(folder)
    return graph


def convert(export: Export, backbone: Path | None, check_on: Sequence[Path], say: Say) -> Graph:
    """It is checked on made-up images, and on the files and folders of `check_on`."""
    _check_possible(export)
    from sites.inference.portable import graph

    model = TrainedModel(export, backbone, "cpu")
    weights = chain(model.backbone.state_dict().values(), export.tensors.values())
    if sum(each.nbytes for each in weights) > _LARGEST:
        raise InputError(f"This model is over the 2 GB that one ONNX file can hold. {_INSTEAD}")
    made_up, given = _made_up(input_shape(export)), _given(model, check_on)
    first = [*islice(given, 1)]  # So that a wrong path is refused before the wait.
    say("Tracing the model")
    try:
        proto = graph.trace(model, made_up[0])
        proto.producer_name, proto.producer_version = "fedsim", export.manifest.version
        for key, value in described(model, [each.name for each in proto.graph.output]).items():
            proto.metadata_props.add(key=key, value=json.dumps(value, ensure_ascii=False))
        run = graph.runner(content := proto.SerializeToString(), torch.get_num_threads())
    except MemoryError:
        raise
    except Exception as error:  # torch and ONNX Runtime have many classes, and no base for them.
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:160].rstrip(".")
        raise InputError(
            f"The method '{method_name(model.settings.method)}' on this backbone takes a step "
            f"that cannot be written as ONNX ({cause}). {_INSTEAD}"
        ) from error
    largest, count = 0.0, 0
    for pixels in _batches(chain(made_up, first, given)):
        say(f"Checking it with ONNX Runtime, after {count} images")
        answers, count = run(pixels), count + len(pixels)
        for name, own in graph.outputs_of(model, pixels).items():
            gap = float(np.abs(answers[name].astype(float) - own.numpy()).max())
            limit = TOLERANCE if name == graph.PROBABILITIES else _LOOSELY
            if not gap <= limit:  # NaN too.
                raise InputError(
                    f"In ONNX Runtime this model's '{name}' would differ from fedsim's by "
                    f"{gap:.1e}, and at most {limit:.0e} is allowed. Nothing was written. "
                    f"{_INSTEAD}"
                )
            largest = max(largest, gap) if name == graph.PROBABILITIES else largest
    return Graph(content, largest, len(made_up), count - len(made_up), export.manifest.warning)


def _check_possible(export: Export) -> None:
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError(
            "Writing ONNX needs the extra 'onnx'. In fedsim's folder, install it with: "
            'pip install -c constraints.txt ".[onnx]"'
        )
    if export.settings.backbone.precision == "bfloat16":
        raise InputError(
            "This model computes in bfloat16, whose rounding ONNX Runtime does not repeat. For "
            "ONNX, train it with backbone.precision set to auto or float32."
        )
    if export.settings.image.version == 1:
        raise InputError(
            "This model does not record how its images were scaled, which an ONNX file must say. "
            "For ONNX, train it again."
        )


def _made_up(shape: Sequence[int]) -> list[Tensor]:
    """Clouds from coarse to fine and from dark to bright, in grey and in colour."""
    generator, (channels, *size) = torch.Generator().manual_seed(0), shape
    mode, images = "bilinear" if len(size) == 2 else "trilinear", []
    for number, cells in enumerate((2, 3, 4, 6, 8, 16, 32, 64)):
        cloud = torch.rand(
            1, channels if number % 2 else 1, *[cells] * len(size), generator=generator
        )
        cloud = interpolate(cloud, size, mode=mode)[0] ** (0.5, 1, 3)[number % 3]
        images.append(cloud.expand(*shape).contiguous())
    return images


def _given(model: TrainedModel, paths: Sequence[Path]) -> Iterator[Tensor]:
    paths = [path.expanduser() for path in paths]
    for each in find_inputs(paths, model.manifest).found if paths else ():
        if each.problem:
            raise InputError(each.problem)
        yield from model.prepare(model.read(each.case), keep_pixels=False).views.values()


def _batches(images: Iterable[Tensor]) -> Iterator[Tensor]:
    images = iter(images)
    while batch := [*islice(images, _AT_ONCE)]:
        yield torch.stack(batch)
