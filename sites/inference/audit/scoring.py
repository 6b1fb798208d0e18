"""Put a site's members and non-members through every test that the stored tensors allow."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy

from fedsim.backbone import Backbone, Clip, Frozen
from fedsim.methods.base import Contribution, Method, Model, label_space, places_of
from fedsim.methods.own import own_method
from fedsim.privacy.curator import Floats
from fedsim.privacy.membership import label_scores, mean_scores, scatter_scores
from fedsim.privacy.separation import judge
from fedsim.protocol import Scope
from fedsim.statistics.moments import scatter_matrix
from fedsim.tasks.segmentation.loss import mask_loss
from fedsim.tensors import Tensors, moved, prefixed
from sites.catalogue.case import Case
from sites.features.dataset import Dataset
from sites.inference.audit.stored import Stored

_CLIP = "clip"
_TINY = 1e-12

_LossTest = Callable[[Frozen, Tensor], Floats]


@torch.no_grad()
def audit_site(
    site: str,
    data: Dataset,
    stored: Stored,
    method: Method[Any],
    backbone: Backbone,
    clip: Clip | None,
) -> dict[str, Any]:
    """The site's part of the audit, as `judge` gives it."""
    part, chosen = stored.contributions[site], _compared(data, stored, site)
    model = replace(stored.model, site=site if method.told_site else None)
    models = {"loss": model, **_own_model(part, stored, method)}
    losses = {name: _loss_test(method, backbone, own, part) for name, own in models.items()}
    sent, shared = (moved(tensors, backbone.device) for tensors in (part.tensors, model.tensors))
    scored, behind = defaultdict(list), defaultdict(list)
    cases = data.cases(chosen, part.classes)
    for frozen, targets in cases.batches(stored.settings.train.batch_size):
        for name, test in losses.items():
            scored[name].append(test(frozen, targets))
        own = method.summed_features(backbone, sent, shared, frozen)
        for name, features in (own | ({_CLIP: frozen.final} if clip else {})).items():
            behind[name].append(features.float().cpu())
    described = {name: torch.cat(batches) for name, batches in behind.items()}
    if clip and chosen:
        described[_CLIP] = torch.cat([described[_CLIP], data.clip_embeddings(chosen, clip)], dim=1)
    groups = cases.labels if cases.labels.ndim == 1 else cases.origins()
    statistics = part.tensors | prefixed(_CLIP, stored.alignments.get(site, {}))
    scores = dict(_statistics_tests(described, statistics, chosen, groups, stored))
    scores |= {name: np.concatenate(batches) for name, batches in scored.items()}
    classes = [frozenset(data.manifest.classes_of(case)) & {*part.classes} for case in chosen]
    patients = np.array([case.patient for case in chosen], str)
    return judge(scores, patients, classes, np.array([case.split == "train" for case in chosen]))


def _compared(data: Dataset, stored: Stored, site: str) -> list[Case]:
    """The cases that were learnt from, and those of patients who have none in training."""
    manifest, taught = data.manifest, stored.sites[site].taught
    held_out = manifest.select("test", taught)
    # A user's own method is handed the validation cases, and may have learnt from them.
    if not own_method(stored.settings.method):
        held_out += manifest.select("validation", taught)
    training = {case.patient for case in manifest.select("train")}
    floor, gone = stored.sites[site].min_class_size, manifest.history.gone
    untaught = manifest.waiting(floor) if manifest.history.cuts else []
    absent = {*gone, *(case.file for case in untaught)}
    members = [case for case in manifest.select("train", taught) if case.file not in absent]
    return members + [c for c in held_out if c.patient not in training]


def _statistics_tests(
    described: Tensors, statistics: Tensors, cases: list[Case], labels: Tensor, stored: Stored
) -> Iterator[tuple[str, Floats]]:
    patients, sizes = np.array([c.patient for c in cases], str), Counter(c.patient for c in cases)
    noisy = stored.settings.privacy.epsilon is not None
    weights = np.array([1 / sizes[case.patient] if noisy else 1.0 for case in cases])
    for name, features in described.items():
        means = torch.atleast_2d(statistics[name if name in statistics else f"{name}.means"])
        if (scatter := statistics.get(f"{name}.scatter")) is not None:
            yield f"scatter:{name}", scatter_scores(features, means, scatter_matrix(scatter))
        yield f"mean:{name}", mean_scores(features, means, labels.numpy(), patients, weights)


def _own_model(part: Contribution, stored: Stored, method: Method[Any]) -> dict[str, Model]:
    """The model with the least of other sites in it that the server can make of what it has.

    That is the site's part alone; or, where one model is handed on, that model as it left the site.
    """
    every = list(stored.contributions.values())
    handed_on = [other for other in every if other.stage <= part.stage]
    parts = handed_on if method.inherits == "model" else [part]
    if stored.joint or method.told_site or len(parts) == len(every):
        return {}
    condensed: list[Contribution] = []
    for each in parts:
        condensed = method.condense([*condensed, each])
    grid, chosen = method.candidates(), stored.chosen[part.stage]
    candidate = next((row for row in grid if row.items() <= chosen.items()), grid[0])
    sites, groups = [each.site for each in parts], [each.group for each in parts]
    scope = Scope(sites=sites, groups=groups, classes=label_space(parts))
    return {"loss:own": Model(scope, method.assemble(condensed, [candidate]))}


def _loss_test(
    method: Method[Any], backbone: Backbone, model: Model, part: Contribution
) -> _LossTest:
    """For targets that index the site's classes."""
    predict, places = (
        method.predictor(backbone, model),
        places_of(part.classes, model.scope.classes),
    )

    def test(frozen: Frozen, targets: Tensor) -> Floats:
        answers, targets = predict(frozen).probabilities[0].float().cpu(), targets.cpu()
        if targets.ndim == 1:
            return label_scores(answers, places[targets])
        if targets.ndim == 2:
            errors = binary_cross_entropy(
                answers[:, places], (targets == 1).float(), reduction="none"
            )
            return -(errors * (targets >= 0)).sum(1).double().numpy()
        # To this site, another's structure is background.
        own = answers[:, 1 + places]
        logs = torch.cat([1 - own.sum(1, keepdim=True), own], dim=1).clamp(min=_TINY).log()
        each = zip(logs.split(1), targets.split(1), strict=True)
        return np.array([-float(mask_loss(*case)) for case in each])

    return test
