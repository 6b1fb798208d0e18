"""A site's training of its adapter: L = L_CE + L_reg + L_DCL, under AdamW with cosine decay."""

import math
from collections import defaultdict

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from fedsim.config import Settings
from fedsim.learning.cases import Cases
from fedsim.learning.contrast import ContrastSettings, contrast_loss, contrast_terms
from fedsim.learning.fusion import FusionSettings
from fedsim.learning.prototypes import Memory, PrototypeMeter, cosine
from fedsim.model.adapter import AdapterSettings, adapter_deltas, sparsity_loss
from fedsim.model.backbone import Backbone
from fedsim.tensors import Tensors, moved, prefixed, section, snapshot


class AdaptedSettings(Settings):
    """The settings of a method that gives each site a DK-DDIL adapter."""

    adapter: AdapterSettings = AdapterSettings()
    fusion: FusionSettings = FusionSettings()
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
        counts = torch.bincount(cases.labels).to(device)
        self._classes = len(counts)
        balanced = counts.sum() / (len(counts) * counts)
        self._weights = balanced if settings.train.balance_classes else torch.ones_like(balanced)

        self.adapter = moved(snapshot(adapter), device)
        if state:
            self._prototypes = state["prototypes"].to(device)
            classifier = state["classifier"].to(device, copy=True)
        else:
            self._prototypes = self.prototypes_under(self.adapter)
            classifier = normalize(self._prototypes, dim=1)
        self._parameters = self.adapter | {"classifier": classifier}
        for parameter in self._parameters.values():
            parameter.requires_grad_()
        self.best = section("best", state)
        self._best_loss = float(state.get("best_loss", math.inf))
        self._optimiser = self._restore_optimiser(state)

    def train_epoch(self, epoch: int, generator: torch.Generator) -> dict[str, float]:
        """One pass over the cases; returns the mean of each loss term."""
        train = self._settings.train
        batches = self._cases.batch_count(train.batch_size)
        meter = self._new_meter()
        totals: dict[str, Tensor] = defaultdict(
            lambda: torch.zeros((), device=self._backbone.device)
        )
        for index, (frozen, labels) in enumerate(self._cases.batches(train.batch_size, generator)):
            progress = (epoch * batches + index) / (train.epochs * batches)
            for group in self._optimiser.param_groups:
                group["lr"] = train.learning_rate * (1 + math.cos(math.pi * progress)) / 2
            features = self._features(frozen.tokens, self.adapter)
            terms = self.losses(features, labels, progress)
            self._optimiser.zero_grad()
            terms["loss"].backward()
            torch.nn.utils.clip_grad_norm_(self._parameters.values(), train.clip_norm)
            self._optimiser.step()
            meter.add(features, labels)
            for name, term in terms.items():
                totals[name] += term.detach() * len(labels)
        # The contrast of the next epoch aims at the prototypes of this one.
        self._prototypes = meter.prototypes()
        figures = {name: float(total) / len(self._cases) for name, total in totals.items()}
        if not all(map(math.isfinite, figures.values())):
            raise FloatingPointError("the training loss is not finite")
        return figures

    def losses(self, features: Tensor, labels: Tensor, progress: float) -> Tensors:
        """Each term of the objective for one batch, and under `loss` their sum."""
        settings = self._settings
        logits = settings.train.logit_scale * cosine(features, self._parameters["classifier"])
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
        train = self._settings.train
        if not len(validation):
            self.best = snapshot(self.adapter)
            return {}
        counts = torch.bincount(validation.labels).to(self._backbone.device)
        total = 0.0
        for frozen, labels in validation.batches(train.batch_size):
            similarity = cosine(self._features(frozen.tokens, self.adapter), self._prototypes)
            losses = cross_entropy(train.logit_scale * similarity, labels, reduction="none")
            total += float((losses / counts[labels]).sum())
        loss = total / int(counts.count_nonzero())
        if not math.isfinite(loss):
            raise FloatingPointError("the validation loss is not finite")
        if loss <= self._best_loss:
            self.best, self._best_loss = snapshot(self.adapter), loss
        return {"validation_loss": loss}

    @torch.no_grad()
    def prototypes_under(self, adapter: Tensors) -> Tensor:
        """[classes, d] prototypes of the training cases as `adapter` sees them."""
        adapter, meter = moved(adapter, self._backbone.device), self._new_meter()
        for frozen, labels in self._cases.batches(self._settings.train.batch_size):
            meter.add(self._features(frozen.tokens, adapter), labels)
        return meter.prototypes()

    def state(self) -> Tensors:
        state = prefixed("best", self.best) | {
            "best_loss": torch.tensor(self._best_loss, dtype=torch.float64),
            "classifier": self._parameters["classifier"],
            "prototypes": self._prototypes,
        }
        for name, parameter in self._parameters.items():
            state |= prefixed(f"optimiser.{name}", self._optimiser.state[parameter])
        return snapshot(state)

    def _restore_optimiser(self, state: Tensors) -> torch.optim.Optimizer:
        # Decay would pull the scores to the threshold, and a cosine head has no scale to decay.
        decay = self._settings.train.weight_decay
        optimiser = torch.optim.AdamW(
            {"params": [parameter], "weight_decay": decay if name in ("A", "B") else 0.0}
            for name, parameter in self._parameters.items()
        )
        if state:
            moments = [snapshot(section(f"optimiser.{name}", state)) for name in self._parameters]
            optimiser.load_state_dict(optimiser.state_dict() | {"state": dict(enumerate(moments))})
        return optimiser

    def _features(self, tokens: Tensor, adapter: Tensors) -> Tensor:
        return self._backbone.top(tokens, adapter_deltas(adapter, self._settings.adapter))

    def _new_meter(self) -> PrototypeMeter:
        return PrototypeMeter(self._classes, self._backbone.shape.width, self._backbone.device)
