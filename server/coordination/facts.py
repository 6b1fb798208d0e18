"""What the report shows of a finished stage but cannot work out without its tensors."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch

from fedsim.methods.base import Contribution, Method, Turn, newest
from fedsim.methods.dk_ddil.fused import FusedSettings
from fedsim.statistics.prototypes import cosine
from fedsim.training.fusion import fusion_alpha
from server.planning.plan import Plan


def stage_facts(
    method: Method[Any], plan: Plan, turns: list[Turn], contributions: Sequence[Contribution]
) -> dict[str, Any]:
    """`turns` are those of the stage's sites, which are among the `contributions` by now."""
    rounds, last = range(1, method.rounds + 1), turns[-1]
    own = newest([part for part in contributions if part.site == last.site])
    inherited = method.inherits != "nothing" and last.stage > 1 and not plan.is_return(last.stage)
    facts = method.summarise(own) | {
        "tensor_bytes": {
            turn.site: _tensor_bytes(method, (replace(turn, round=number) for number in rounds))
            for turn in turns
        },
        "inherits": method.inherits,
        "fusion": _fusion(method, rounds) if inherited else None,
        "similarity": None,
    }
    if not plan.has_returns(last.stage):
        return facts | {"similarity": None if plan.joint else _similarity(own, contributions)}
    # A return moves the prototypes that earlier stages were compared with.
    firsts = contributions[: len(last.scope.sites)]
    rows = (
        [_similarity(part, firsts) for part in firsts] if last.stage == len(plan.turns) else [None]
    )
    whole = {
        "labels": [[part.site, label] for part in firsts for label in part.classes],
        "similarity": [row for block in rows for row in block or ()],
    }
    adapters = dict(Counter(part.site for part in contributions))
    return facts | {"adapters": adapters, "prototypes": whole if all(rows) else None}


def _tensor_bytes(method: Method[Any], turns: Iterable[Turn]) -> dict[str, int]:
    """By the first part of each name. Only replies of these very shapes were accepted."""
    sizes: Counter[str] = Counter()
    for turn in turns:
        for name, shape in method.reply_shapes(turn).items():
            sizes[name.partition(".")[0]] += torch.float32.itemsize * prod(shape)
    return dict(sizes)


def _fusion(method: Method[Any], rounds: range) -> list[float] | None:
    settings = method.settings
    if not (isinstance(settings, FusedSettings) and settings.fusion.enabled):
        return None
    train = settings.train
    return [fusion_alpha(train.epochs_of(n).start, train.epochs, settings.fusion) for n in rounds]


def _similarity(
    own: Contribution, contributions: Sequence[Contribution]
) -> list[list[float]] | None:
    """The cosines of one site's prototypes with every site's, its own included."""
    prototypes = [part.tensors.get("prototypes", torch.empty(0)) for part in contributions]
    if [len(each) for each in prototypes] != [len(part.classes) for part in contributions]:
        return None
    cosines = cosine(own.tensors["prototypes"], torch.cat(prototypes))
    return cosines.double().round(decimals=4).tolist()
