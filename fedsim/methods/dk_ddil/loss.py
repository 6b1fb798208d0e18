"""What a site minimises when it trains its adapter to classify: L = L_CE + L_reg + L_DCL."""

import math

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from fedsim.adapters.expert import expert_deltas
from fedsim.adapters.rank_masked import sparsity_loss
from fedsim.backbone import Cases, Frozen
from fedsim.methods.dk_ddil.fused import FusedSettings
from fedsim.statistics.moments import Moments, measure, pool
from fedsim.statistics.prototypes import Memory, PrototypeMeter, cosine
from fedsim.tasks.classification.readout import class_weights
from fedsim.tensors import Tensors, moved, section, snapshot
from fedsim.training.contrast import ContrastSettings, contrast_loss, contrast_terms
from fedsim.training.loop import Lesson, Objective
from fedsim.training.optimiser import Batch

TEMPERATURES = (1.0, 0.125, 0.25, 0.5, 2.0, 4.0, 1 / 16, 1 / 32, 1 / 64, 1 / 128)
"""For the prototypes' cosines, which differ little once DCL has drawn all features together."""


class AdaptedSettings(FusedSettings):
    contrast: ContrastSettings = ContrastSettings()


class AdapterLoss:
    """For one round. Besides the adapter it trains a classifier, which stays at the site."""

    def __init__(self, settings: AdaptedSettings, lesson: Lesson, cells: tuple[int, int]) -> None:
        """`cells` counts the sites and classes. A training label is site * classes + class.

        Every class must be among the lesson's cases. They are balanced within each site.
        """
        self._sites, self._classes = cells
        self._backbone, self._settings, self._cases = lesson.backbone, settings, lesson.cases
        device, start, state = lesson.backbone.device, lesson.start(), lesson.state
        self._adapter, self._memory = section("adapter", start), Memory(**section("memory", start))
        balance = settings.train.balance_classes
        self._weights = class_weights(lesson.cases.labels, balance=balance).to(device)
        if state:
            self._prototypes = state["prototypes"].to(device)
            self._classifier = state["classifier"].to(device, copy=True)
        else:
            moments = self.moments_under(self._adapter, lesson.generator)
            self._prototypes = self.class_means(moments).to(device)
            self._classifier = normalize(self._prototypes, dim=1)
        self._meter = self._new_meter()
        self._contrasts = any(weight for _, weight in settings.contrast)

    def objective(self) -> Objective:
        parameters = self._adapter | {"classifier": self._classifier}
        return Objective(
            parameters,
            self._losses,
            self._validation_loss,
            unsent=("classifier",),
            after_pass=self._renew,
        )

    def state(self) -> Tensors:
        """What the next round needs, besides the loop's own."""
        return snapshot({"classifier": self._classifier, "prototypes": self._prototypes})

    @torch.no_grad()
    def moments_under(self, adapter: Tensors, thinning: torch.Generator | None = None) -> Moments:
        """By label, of the training cases' L2-normalised features.

        With `thinning`, on as few patches as a training step sees, which is enough to start from.
        """
        adapter = moved(adapter, self._backbone.device)
        untrained = not any(adapter[name].any() for name in ("A", "bias") if name in adapter)

        def features(frozen: Frozen) -> Tensor:
            if untrained and frozen.final.shape[1]:
                return normalize(frozen.final[:, : self._backbone.shape.width], dim=1)
            if thinning is not None:
                frozen = self._backbone.thinned(frozen, self._settings.train.patch_share, thinning)
            return normalize(self._features(frozen, adapter), dim=1)

        groups = self._sites * self._classes
        return pool(
            self._cases.each(lambda frozen, labels: measure(features(frozen), labels, groups))
        )

    def class_means(self, moments: Moments) -> Tensor:
        counts = moments.counts.view(self._sites, self._classes, 1)
        means = moments.means.view(self._sites, self._classes, -1)
        return (counts / counts.sum(0) * means).sum(0).float()

    def _losses(self, parameters: Tensors, batch: Batch[Frozen]) -> Tensors:
        settings, labels = self._settings, batch.targets % self._classes
        features = self._features(batch.inputs, parameters)
        self._meter.add(features, labels)
        logits = settings.train.logit_scale * cosine(features, parameters["classifier"])
        weights = self._weights[batch.targets]
        entropy = (cross_entropy(logits, labels, reduction="none") * weights).mean()
        sparsity = sparsity_loss(parameters["scores"], settings.adapter)
        loss = entropy + sparsity
        with torch.set_grad_enabled(self._contrasts):  # Terms without weight are only reported.
            terms = contrast_terms(features, labels, self._prototypes, self._memory)
        if self._contrasts:
            loss = loss + contrast_loss(terms, batch.progress, settings.contrast)
        return {"loss": loss, "cross_entropy": entropy, "sparsity": sparsity, **terms}

    def _renew(self) -> None:
        """The contrast of the next epoch aims at the prototypes of this one."""
        self._prototypes = self._meter.prototypes()
        self._meter = self._new_meter()

    def _new_meter(self) -> PrototypeMeter:
        return PrototypeMeter(self._classes, self._backbone.shape.width, self._backbone.device)

    def _validation_loss(self, validation: Cases) -> float:
        """Class-balanced. With one class it is always 0, and so the latest adapter is kept.

        Under DCL it is that at the best temperature, or the least trained adapter would win.
        """
        scale, heats = self._settings.train.logit_scale, TEMPERATURES if self._contrasts else (1,)
        weights = class_weights(validation.labels, balance=True).to(self._backbone.device)

        def total(frozen: Frozen, labels: Tensor) -> Tensor:
            similarity = cosine(self._features(frozen, self._adapter), self._prototypes)
            each = (cross_entropy(scale / t * similarity, labels, reduction="none") for t in heats)
            return torch.stack([(losses * weights[labels]).sum() for losses in each])

        by_heat = torch.stack([*validation.each(total)], dim=1).tolist()
        return min(map(math.fsum, by_heat)) / len(validation)

    def _features(self, frozen: Frozen, adapter: Tensors) -> Tensor:
        deltas = expert_deltas(adapter, self._settings.adapter, frozen)
        return self._backbone.top(frozen.tokens, deltas)
