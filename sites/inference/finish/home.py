"""A site that plays the server's part for itself. No reply goes to the outbox."""

import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch

from fedsim import protocol
from fedsim.admission import refusals
from fedsim.errors import InputError
from fedsim.methods.base import Contribution, Method, Model, Returns
from fedsim.methods.routed.home import WEIGHTS, home_tensors
from fedsim.methods.routed.private import PrivateRouted
from fedsim.metrics import screening
from fedsim.settings.sections import Settings
from fedsim.statistics import familiarity
from fedsim.tasks import TASKS, Validation
from fedsim.tensors import Tensors, from_bytes, to_bytes
from sites.client.kit import Host
from sites.client.scoring import Scorer
from sites.client.site import Site, described
from sites.gate import Kept


class Calibrated(NamedTuple):
    model: Model
    validation: Validation
    leaning: list[float] | None


class Home(Site):
    """Under settings without noise, so that its own method is the plain one."""

    @classmethod
    @contextmanager
    def opened(cls, host: Host, settings: Settings, kept: Kept) -> Iterator[Self]:
        """Of its training, only the images' features stay in the cache."""
        request = protocol.Describe(run=f"finish-{secrets.token_hex(4)}", settings={}, data={})
        home = cls(host, request, settings)
        try:
            home._state.save_manifest(kept.manifest, kept.pictures)
            for refusal in refusals({host.site.name: home._holdings}, settings, complete=False):
                raise InputError(refusal.text)
            yield home
        finally:
            shutil.rmtree(home._cache / "runs" / request.run, ignore_errors=True)

    @property
    def description(self) -> protocol.Description:
        return described(self._holdings, self._settings, self._host.device)

    def alone(self, say: Callable[[str], object]) -> Calibrated:
        """What a run of this site by itself would end with."""
        name, method, returned = self._spec.name, self._method, Tensors()
        group = self._spec.group or name
        scope = protocol.Scope(sites=[name], groups=[group], classes=self._taught)
        for number in range(1, method.rounds + 1):
            say(f"Training at {name}: round {number} of {method.rounds}")
            request = protocol.Train(
                run=self._request.run, settings={}, data={}, stage=1, scope=scope, round=number
            )
            turn = self._turn(request)
            reply = _copy(self.train(request, _copy(method.send(turn, [], returned))).tensors)
            if not all(tensor.isfinite().all() for tensor in reply.values()):
                raise FloatingPointError("what was learnt is not finite")
            returned = method.merge(Returns([turn], [reply], lambda own, _: own[0]), [], returned)
        part = Contribution(name, group, turn.classes, turn.counts, turn.cases, returned, stage=1)
        parts = method.condense([part])
        say("Calibrating")
        return self._calibrated(
            method, scope, method.candidates(), lambda grid: method.assemble(parts, grid)
        )

    @torch.no_grad()
    def finished(self, method: PrivateRouted[Any], shared: Model, alone: Model) -> Calibrated:
        classes = list(dict.fromkeys([*shared.scope.classes, *self._taught]))
        borrowed = method.borrowed(shared, self._spec.name, self._cases("train", self._taught))
        return self._calibrated(
            method,
            shared.scope.model_copy(update={"classes": classes}),
            WEIGHTS,
            lambda weights: borrowed | home_tensors(alone, classes, weights),
        )

    @torch.no_grad()
    def threshold(self, method: Method[Any], model: Model) -> screening.Threshold | None:
        """For screening, from the site's own validation patients."""
        if not self._settings.positive:
            return None
        positives = self._exact(method, model).validation_positives(self._taught)
        return screening.choose_threshold([positives], self._settings.target_sensitivity)

    @torch.no_grad()
    def counts(self, method: Method[Any], model: Model) -> Any:
        """Of its test cases. Every model meets the same draws of patients."""
        return self._exact(method, model).test()[0]

    @torch.no_grad()
    def _calibrated(
        self,
        method: Method[Any],
        scope: protocol.Scope,
        grid: Sequence[Any],
        assemble: Callable[[Sequence[Any]], Tensors],
    ) -> Calibrated:
        task, name = TASKS[self._settings.task], self._spec.name
        scorer = self._exact(method, Model(scope, _copy(assemble(grid))))
        sums = scorer.validate(self._taught, len(grid))
        validation = task.choose([sums], [self.description])
        tensors = assemble([grid[validation.candidate]])
        tensors |= task.chosen_tensors(validation, scope.classes)
        if (threshold := familiarity.choose_threshold([sums.strangeness])) is not None:
            tensors[familiarity.THRESHOLD] = torch.tensor([threshold])
        leaning = task.leanings({name: sums}, validation.candidate).get(name)
        return Calibrated(Model(scope, _copy(tensors)), validation, leaning)

    def _exact(self, method: Method[Any], model: Model) -> Scorer:
        """With no floor, as nothing leaves."""
        return Scorer(self._data, model, method.predictor(self._backbone, model), self._settings)


def _copy(tensors: Tensors) -> Tensors:
    """As a message or a file would give them back."""
    return from_bytes(to_bytes(tensors))
