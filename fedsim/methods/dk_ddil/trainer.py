"""A site's training of its adapter to classify: L = L_CE + L_reg + L_DCL."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from fedsim.adapters.expert import ExpertSettings, expert_deltas
from fedsim.adapters.rank_masked import sparsity_loss
from fedsim.backbone.cases import Cases
from fedsim.backbone.vit import Backbone, Frozen
from fedsim.settings.sections import Idle, idle_if
from fedsim.statistics.moments import Moments, measure, pool
from fedsim.statistics.prototypes import Memory, PrototypeMeter, cosine
from fedsim.tasks.classification.readout import class_weights
from fedsim.tensors import Tensors, moved, snapshot
from fedsim.training.contrast import ContrastSettings, contrast_loss, contrast_terms
from fedsim.training.fusion import FusionSettings
from fedsim.training.optimiser import Best, Optimiser


class FusedSettings(ExpertSettings):
    """The settings of a method that gives each site a DK-DDIL adapter."""

    fusion: FusionSettings = FusionSettings()

    def idle_keys(self) -> Idle:
        reason = "alpha moves between rounds, and train.epochs makes only one"
        return idle_if(self.train.rounds == 1, reason, "fusion.schedule") | super().idle_keys()


class AdaptedSettings(FusedSettings):
    contrast: ContrastSettings = ContrastSettings()


class AdapterTrainer:
    """Trains for one round. All that the next round needs, bar the adapter, is in `state()`."""

    def __init__(
        self,
        backbone: Backbone,
        settings: AdaptedSettings,
        cases: Cases,
        adapter: Tensors,
        memory: Memory,
        state: Tensors,
    ) -> None:
        """Every class from 0 to the largest label must be among `cases`. `state` may be empty."""
        device = backbone.device
        self._backbone, self._settings, self._cases = backbone, settings, cases
        self._memory = Memory(*(tensor.to(device) for tensor in memory))
        balance = settings.train.balance_classes
        self._weights = class_weights(cases.labels, balance=balance).to(device)

        self.adapter = moved(snapshot(adapter), device)
        if state:
            self._prototypes = state["prototypes"].to(device)
            self._classifier = state["classifier"].to(device, copy=True)
        else:
            self._prototypes = self.prototypes_under(self.adapter)
            self._classifier = normalize(self._prototypes, dim=1)
        self.best = Best(state)
        parameters = self.adapter | {"classifier": self._classifier}
        self._optimiser = Optimiser(parameters, settings.train, state)

    def train_epoch(self, epoch: int, generator: torch.Generator) -> dict[str, float]:
        """One pass over the cases; returns the mean of each loss term."""
        backbone = self._backbone
        meter = PrototypeMeter(len(self._weights), backbone.shape.width, backbone.device)

        def objective(frozen: Frozen, labels: Tensor, progress: float) -> Tensors:
            frozen = backbone.thinned(frozen, self._settings.train.patch_share, generator)
            features = self._features(frozen, self.adapter)
            meter.add(features, labels)
            return self.losses(features, labels, progress)

        figures = self._optimiser.run_epoch(self._cases, objective, epoch, generator)
        # The contrast of the next epoch aims at the prototypes of this one.
        self._prototypes = meter.prototypes()
        return figures

    def losses(self, features: Tensor, labels: Tensor, progress: float) -> Tensors:
        """Each term of the objective for one batch, and under `loss` their sum."""
        settings = self._settings
        logits = settings.train.logit_scale * cosine(features, self._classifier)
        entropy = (cross_entropy(logits, labels, reduction="none") * self._weights[labels]).mean()
        sparsity = sparsity_loss(self.adapter["scores"], settings.adapter)
        terms = contrast_terms(features, labels, self._prototypes, self._memory)
        loss = entropy + sparsity + contrast_loss(terms, progress, settings.contrast)
        return {"loss": loss, "cross_entropy": entropy, "sparsity": sparsity, **terms}

    @torch.no_grad()
    def keep_if_best(self, validation: Cases) -> dict[str, float]:
        """Keep the adapter if its class-balanced validation loss is the lowest so far.

        With no validation case, or one class (whose loss is always 0), the latest is kept.
        """
        if not len(validation):
            return self.best.offer(self.adapter, None)
        train, total = self._settings.train, 0.0
        weights = class_weights(validation.labels, balance=True).to(self._backbone.device)
        for frozen, labels in validation.batches(train.batch_size):
            similarity = cosine(self._features(frozen, self.adapter), self._prototypes)
            losses = cross_entropy(train.logit_scale * similarity, labels, reduction="none")
            total += float((losses * weights[labels]).sum())
        return self.best.offer(self.adapter, total / len(validation))

    def prototypes_under(self, adapter: Tensors) -> Tensor:
        """[classes, d] prototypes of the training cases as `adapter` sees them."""
        return self.moments_under(adapter).means.float().to(self._backbone.device)

    @torch.no_grad()
    def moments_under(self, adapter: Tensors) -> Moments:
        """By class, of the training cases' L2-normalised features."""
        adapter = moved(adapter, self._backbone.device)
        untrained = not any(adapter[name].any() for name in ("A", "bias") if name in adapter)

        def features(frozen: Frozen) -> Tensor:
            if untrained and frozen.final.shape[1]:
                return normalize(frozen.final[:, : self._backbone.shape.width], dim=1)
            return normalize(self._features(frozen, adapter), dim=1)

        batches = self._cases.batches(self._settings.train.batch_size)
        return pool(measure(features(each), labels, len(self._weights)) for each, labels in batches)

    def state(self) -> Tensors:
        own = {"classifier": self._classifier, "prototypes": self._prototypes}
        return snapshot(own) | self.best.state() | self._optimiser.state()

    def _features(self, frozen: Frozen, adapter: Tensors) -> Tensor:
        deltas = expert_deltas(adapter, self._settings.adapter, frozen)
        return self._backbone.top(frozen.tokens, deltas)
