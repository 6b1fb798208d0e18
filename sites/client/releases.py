"""All that may leave a site. A release declares its form from public facts, before any is filled.

The outbox holds each reply against its release, and a dry run shows the same declarations.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from fedsim import protocol

if TYPE_CHECKING:  # They load torch, and a failure must leave without it.
    from fedsim.methods.base import Method, Turn
    from fedsim.tasks.checks import Classification, Segmentation
    from fedsim.tensors import Shapes, Tensors


class Release:
    answers: ClassVar[type[protocol.Request]]

    def header_type(self) -> type[protocol.Header]:
        raise NotImplementedError

    def shapes(self) -> "Shapes":
        """Of its tensors, which are float32."""
        return {}

    def of(self, header: protocol.Header, tensors: "Tensors | None" = None) -> "Reply":
        return Reply(self, header, tensors or {})


class Reply(NamedTuple):
    release: Release
    header: protocol.Header
    tensors: "Tensors"


class Description(Release):
    answers = protocol.Describe

    def header_type(self) -> type[protocol.Header]:
        return protocol.Description


@dataclass(frozen=True)
class AlignmentSums(Release):
    """The moments of the frozen features and CLIP's embeddings, side by side."""

    answers = protocol.Align
    backbone: protocol.BackboneShape
    clip: protocol.ClipShape

    def header_type(self) -> type[protocol.Header]:
        return protocol.Trained

    def shapes(self) -> "Shapes":
        width = 2 * self.backbone.width + self.clip.width
        return {"means": (1, width), "scatter": (width, width)}


@dataclass(frozen=True)
class Training(Release):
    """What one round has taught."""

    answers = protocol.Train
    method: "Method[Any]"
    turn: "Turn"

    def header_type(self) -> type[protocol.Header]:
        return protocol.Trained

    def shapes(self) -> "Shapes":
        return self.method.reply_shapes(self.turn)


@dataclass(frozen=True)
class ValidationSums(Release):
    answers = protocol.Calibrate
    task: "Classification | Segmentation"

    def header_type(self) -> Any:
        return self.task.validated


@dataclass(frozen=True)
class TestCounts(Release):
    answers = protocol.Evaluate
    task: "Classification | Segmentation"

    def header_type(self) -> Any:
        return self.task.tested


class Failure(Release):
    """In place of any other, even if the request could not be read."""

    def header_type(self) -> type[protocol.Header]:
        return protocol.Failure
