"""All that may leave a site. A release declares its form from public facts, before any is filled.

The outbox holds each reply against its release, and a dry run shows the same declarations.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from fedsim import protocol

if TYPE_CHECKING:  # They load torch, and a failure must leave without it.
    from fedsim.methods.base import Method, Turn
    from fedsim.tasks import Task
    from fedsim.tensors import Tensors


class Release:
    answers: ClassVar[type[protocol.Request]]
    header_type: type[protocol.Header]
    shapes: Mapping[str, tuple[int, ...]] = {}
    """Of its tensors, which are float32."""

    def of(self, header: protocol.Header, tensors: "Tensors | None" = None) -> "Reply":
        return Reply(self, header, tensors or {})


class Reply(NamedTuple):
    release: Release
    header: protocol.Header
    tensors: "Tensors"


class Description(Release):
    answers = protocol.Describe
    header_type = protocol.Description


class AlignmentSums(Release):
    answers = protocol.Align
    header_type = protocol.Trained

    def __init__(self, backbone: protocol.BackboneShape, clip: protocol.ClipShape) -> None:
        self.shapes = protocol.Align.shapes(backbone, clip)


class Training(Release):
    """What one round has taught."""

    answers = protocol.Train
    header_type = protocol.Trained

    def __init__(self, method: "Method[Any]", turn: "Turn") -> None:
        self.shapes = method.reply_shapes(turn)


class ValidationSums(Release):
    answers = protocol.Calibrate

    def __init__(self, task: "Task") -> None:
        self.header_type = task.validated


class TestCounts(Release):
    answers = protocol.Evaluate

    def __init__(self, task: "Task") -> None:
        self.header_type = task.tested


class Failure(Release):
    """In place of any other, even if the request could not be read."""

    header_type = protocol.Failure
