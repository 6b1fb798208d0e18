"""All that may leave a site. A release declares its form from public facts, before any is filled.

The outbox holds each reply against its release, and a dry run shows the same declarations.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from fedsim import protocol
from sites.privacy.account import Receipt

if TYPE_CHECKING:  # They load torch, and a failure must leave without it.
    from fedsim.methods.base import Method, Turn
    from fedsim.tasks import Task
    from fedsim.tensors import Tensors

_Shapes = Mapping[str, tuple[int, ...]]


class Release:
    answers: type[protocol.Request]
    header_type: type[protocol.Header]
    shapes: Mapping[str, tuple[int, ...]] = {}
    """Of its tensors, which are float32 unless they are masked."""
    is_free: ClassVar[bool] = False
    """Whether it says nothing of any patient, and so needs no noise."""
    is_exact: ClassVar[bool] = False
    """Whether it holds counts that may describe fewer patients than the floor."""

    def of(
        self,
        header: protocol.Header,
        tensors: "Tensors | None" = None,
        receipt: Receipt | None = None,
    ) -> "Reply":
        return Reply(self, header, tensors or {}, receipt)


class Reply(NamedTuple):
    release: Release
    header: protocol.Header
    tensors: "Tensors"
    receipt: Receipt | None = None
    """For the noise in it, from the site's account."""


class Offer(Release):
    answers, header_type, is_free = protocol.Consent, protocol.Offer, True


class Description(Release):
    answers, header_type = protocol.Describe, protocol.Description


class ExactDescription(Description):
    is_exact = True


class AlignmentSums(Release):
    answers, header_type = protocol.Align, protocol.Trained

    def __init__(self, backbone: protocol.BackboneShape, clip: protocol.ClipShape) -> None:
        self.shapes = protocol.Align.shapes(backbone, clip)


class Training(Release):
    """What one round has taught."""

    answers, header_type = protocol.Train, protocol.Trained

    def __init__(self, method: "Method[Any]", turn: "Turn") -> None:
        self.shapes = method.reply_shapes(turn)


class ValidationSums(Release):
    answers, is_exact = protocol.Calibrate, True

    def __init__(self, task: "Task") -> None:
        self.header_type = task.validated


class Positives(Release):
    answers, header_type, is_exact = protocol.Calibrate, protocol.Positives, True


class TestCounts(Release):
    """Right and wrong answers. For masks, sums of Dice, boundary distances and lesions; and of
    millilitres, if they are of at least the floor in patients."""

    answers, is_exact = protocol.Evaluate, True

    def __init__(self, task: "Task") -> None:
        self.header_type = task.tested


class Review(Release):
    """Two scores, each of at least the floor in patients."""

    answers, header_type = protocol.Review, protocol.Reviewed


class PartOfASum(Release):
    """A header, and any tensors of the `summed` shapes as one row of masked words."""

    def __init__(
        self, answers: type[protocol.Request], header: type[protocol.Header], summed: _Shapes
    ) -> None:
        self.answers, self.header_type = answers, header
        self.shapes = {protocol.WORDS: (sum(map(math.prod, summed.values())),)} if summed else {}


class Seed(Release):
    answers, header_type, is_free = protocol.Unmask, protocol.Seed, True


class Failure(Release):
    """In place of any other, even if the request could not be read."""

    is_free = True

    def __init__(self, header: type[protocol.Failure] = protocol.Failure) -> None:
        self.header_type = header
