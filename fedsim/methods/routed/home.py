"""A private model as one hospital finishes it, on its exact data. The result is never sent.

    answer = softmax(log own + weight * evidence)

`own` is what `routed` learns from that hospital alone, and `evidence` the logits of the other
hospitals' shared head. They alone speak for a class that the hospital has not learnt, but only as
far as the image looks like a class that they know: they cannot tell it from one they never met.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedsim.backbone import Backbone, Frozen
from fedsim.methods.base import Method, Model, Prediction, Predictor, places_of
from fedsim.protocol import Scope
from fedsim.tasks import TASKS
from fedsim.tensors import Tensors, prefixed, section

HOME = "home"
WEIGHTS = (0.3, 0.0, 0.15, 0.5)
"""Of the evidence. The hospital chooses among them on its validation cases. At 0 its
classifier is the one that it would have alone."""

_UNMET_ODDS = 0.1
"""Of a class that the hospital has too few of, or a structure that it does not outline."""
_TINY, _NEARLY_SURE = 1e-12, 1e-7


def home_tensors(own: Model, classes: Sequence[str], weights: Sequence[float]) -> Tensors:
    """`own` has one candidate. The model's `classes` begin with the shared model's."""
    places = places_of(own.scope.classes, classes)
    added = {"places": places, "weights": torch.tensor(weights)}
    return prefixed(HOME, prefixed("own", own.tensors) | added)


def finished_predictor(
    method: Method[Any],
    backbone: Backbone,
    scope: Scope,
    home: Tensors,
    evidence: Callable[[Frozen], Tensor],
    known: Tensor,
) -> Predictor:
    """`known` says which of the shared model's classes another hospital has taught."""
    places, first = home["places"], int(TASKS[method.settings.task].has_masks)
    classes = [scope.classes[place] for place in places.tolist()]
    alone = Scope(sites=scope.sites[:1], groups=scope.groups[:1], classes=classes)
    predict_own = method.predictor(backbone, Model(alone, section("own", home)))
    if TASKS[method.settings.task].has_findings:
        return _by_finding(predict_own, evidence, home, known, len(scope.classes))
    channels = torch.cat([places.new_zeros(first), places + first])
    odds = known.new_zeros(first + len(scope.classes))
    odds[first : first + len(known)] = _UNMET_ODDS * known
    in_common = ((odds[channels] > 0) | (channels < first)).to(odds)

    def predict(frozen: Frozen) -> Prediction:
        own, shared = predict_own(frozen), evidence(frozen).movedim(1, -1)
        shared = torch.cat([shared, shared.new_zeros(*shared.shape[:-1], len(odds))], dim=-1)
        shared, logs = shared[..., : len(odds)], own.probabilities[0].clamp(min=_TINY).log()
        rest = shared - shared[..., channels].logsumexp(-1, keepdim=True) + odds.log()

        def blended(weight: Tensor) -> Tensor:
            blend = (logs.movedim(1, -1) + weight * shared[..., channels]).log_softmax(-1)
            # Validation cannot tell what a structure that the hospital never outlines is worth.
            room = (blend.exp() @ in_common) * (1 if first else weight)
            return (rest + room.log()[..., None]).index_copy(-1, channels, blend)

        probabilities = torch.stack([*map(blended, home["weights"])]).softmax(-1).movedim(-1, 2)
        return Prediction(probabilities, None, own.strangeness, own.deltas)

    return predict


def _by_finding(
    predict_own: Predictor,
    evidence: Callable[[Frozen], Tensor],
    home: Tensors,
    known: Tensor,
    findings: int,
) -> Predictor:
    """In log odds. The others alone speak for a finding that the hospital does not teach."""
    places, taught = home["places"], pad(known, (0, findings - len(known)))

    def predict(frozen: Frozen) -> Prediction:
        own, shared = predict_own(frozen), pad(evidence(frozen), (0, findings - len(known)))
        odds, rest = own.probabilities[0].logit(_NEARLY_SURE), shared.sigmoid() * taught
        blends = ((odds + weight * shared[:, places]).sigmoid() for weight in home["weights"])
        probabilities = torch.stack([rest.index_copy(1, places, blend) for blend in blends])
        return Prediction(probabilities, None, own.strangeness, own.deltas)

    return predict
