"""Trace what `TrainedModel` does to one image, and repeat that over a batch.

Nothing here knows a method or a task. `torch.export` refuses code whose steps depend on the image,
so a graph is never right for the traced example alone.
"""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import helper
from torch import Tensor, nn

from fedsim.statistics.familiarity import THRESHOLD
from fedsim.tensors import Tensors
from sites.inference.trained import TrainedModel

INPUT, PROBABILITIES = "pixels", "probabilities"
_OPSET = 20


@torch.no_grad()
def outputs_of(model: TrainedModel, pixels: Tensor) -> Tensors:
    """What a graph must give for a batch, by the names of its outputs."""
    prediction, tensors = model.predict(pixels)[1], model.model.tensors
    outputs = {PROBABILITIES: model.task.finished(prediction.probabilities, tensors)[0]}
    if prediction.site_weights is not None:
        outputs["site_weights"] = prediction.site_weights
    if prediction.strangeness is not None and THRESHOLD in tensors:
        outputs["unfamiliar"] = prediction.strangeness > tensors[THRESHOLD]
    return outputs


class _OneImage(nn.Module):
    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        self.backbone, self._model = model.backbone, model

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return tuple(each[0] for each in outputs_of(self._model, image[None]).values())


def trace(model: TrainedModel, image: Tensor) -> onnx.ModelProto:
    """`image` is any one input of the backbone."""
    # This pass also fills what is made on first use, which a trace would fill with stand-ins.
    names = [*outputs_of(model, image[None])]
    with _quiet(), torch.no_grad():
        program = torch.export.export(_OneImage(model).eval(), (image,), strict=False)
        traced = torch.onnx.export(program, opset_version=_OPSET, verbose=False)
    assert traced is not None  # It is None only from the older exporter.
    return _over_a_batch(traced.model_proto, names)


def runner(content: bytes, threads: int) -> Callable[[Tensor], dict[str, NDArray[Any]]]:
    """`outputs_of`, by ONNX Runtime on the CPU."""
    onnxruntime.disable_telemetry_events()  # On Windows, where its variable does not reach.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_outputs()]
    return lambda pixels: dict(zip(names, session.run(names, {INPUT: pixels.numpy()}), strict=True))


def _over_a_batch(single: onnx.ModelProto, names: list[str]) -> onnx.ModelProto:
    """ONNX's Scan runs the graph on each image, so that no answer depends on its batch."""
    body = single.graph
    # These hold stack traces, with the paths of the machine that exports.
    for part in (body, *body.node, *body.input, *body.output, *body.value_info, *body.initializer):
        part.ClearField("metadata_props")
    scan = helper.make_node("Scan", [INPUT], names, body=body, num_scan_inputs=1)
    inputs = [_batched(INPUT, body.input[0])]
    graph = helper.make_graph([scan], "fedsim", inputs, [*map(_batched, names, body.output)])
    return helper.make_model(
        graph,
        functions=single.functions,
        opset_imports=single.opset_import,
        ir_version=single.ir_version,
    )


def _batched(name: str, one: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    tensor = one.type.tensor_type
    shape = ["batch", *(axis.dim_value for axis in tensor.shape.dim)]
    return helper.make_tensor_value_info(name, tensor.elem_type, shape)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter talks of its own insides. Whether it did right is checked afterwards."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(before)
