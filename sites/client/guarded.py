"""A site's answers in a guarded run: with noise if it has an epsilon, and never a small count.

With noise, every answer that depends on a patient comes from `_release`, which pays for it first.
"""

import hashlib
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedsim import protocol
from fedsim.backbone import Frozen
from fedsim.errors import InputError
from fedsim.fingerprints import fingerprint
from fedsim.methods.base import Model, Prediction
from fedsim.methods.routed.home import HOME
from fedsim.privacy.curator import Curator
from fedsim.privacy.patients import patients_of
from fedsim.settings.sections import Settings
from fedsim.statistics.familiarity import BINS, one_hot_bins
from fedsim.tasks import TASKS, Validation
from fedsim.tasks.tallies import STRANGENESS, Forms, Tables
from fedsim.tensors import Tensors, check_tensors, section, shapes_of, to_bytes
from sites.cases.manifest import Manifest
from sites.cases.splits.memory import SplitMemory
from sites.catalogue.case import Case
from sites.client import releases
from sites.client.kit import Host
from sites.client.releases import Reply
from sites.client.scoring import Scorer
from sites.client.site import Site, described
from sites.gate import Cohorts
from sites.privacy import cohorts, describing
from sites.privacy.account import Account, AccountError, Ask, Receipt, Said, Whose, budget_after
from sites.privacy.summing import Summer
from sites.privacy.tallying import Tallier, share_of_stage

_LARGEST = 1e6
_FOR_A_REVIEW, _FOR_THE_LEVEL = 0.5, 0.3
_Released = tuple[Said, Receipt | None]


class GuardedSite(Site):
    def steps(self) -> dict[type[protocol.Request], Callable[[Any, Tensors], Reply]]:
        return super().steps() | {protocol.Consent: self.consent, protocol.Unmask: self.unmask}

    def consent(self, request: protocol.Consent, _tensors: Tensors) -> Reply:
        privacy, account = self._settings.privacy, self._account
        left = after = None
        if self._noisy:
            account.check_room(self._origin, privacy)
            if self._spec.name in request.data and self._origin not in account.allowances():
                raise AccountError(f"{account.folder} has no record of run {self._origin}.")
            left, after = account.left(privacy.delta), budget_after(account, self._origin, privacy)
        self.take_up(request)
        if unlisted := describing.unlisted(self._manifest, privacy.classes):
            logging.getLogger("sites").warning("%s: %s", self._spec.name, unlisted)
        offer = protocol.Offer(
            **dict(described(self._outline, self._settings, self._host.device)),
            dated=bool(self._spec.joined) or describing.is_dated(self._manifest),
            budget_left=left,
            budget_after=after,
            sum_key=self._summer.public_key,
        )
        return releases.Offer().of(offer)

    def describe(self, request: protocol.Describe, _tensors: Tensors) -> Reply:
        def count(curator: Curator) -> Said:
            if not self._noisy:
                return Said(self._holdings.model_dump(mode="json"), {})
            fields = describing.noisy_counts(self._manifest, self._outline, curator)
            return Said(self._outline.model_copy(update=fields).model_dump(mode="json"), {})

        self.take_up(request)
        said, receipt = self._release(self._counting_step(), "all", describing.SHARE, count, (1, 1))
        first = protocol.Holdings.model_validate(said.fields)
        for cut in (cut for cut in self._manifest.history.cuts if cut.counted_in):
            work = partial(self._count_cohort, cut.number, first)
            step, whose = self._counting_step(cut.counted_in), (cut.number, cut.number)
            _, receipt = self._release(step, "all", describing.SHARE, work, whose)
        header = described(self._holdings, self._settings, self._host.device)
        return releases.Description().of(header, receipt=receipt)

    def _count_cohort(self, number: int, first: protocol.Holdings, curator: Curator) -> Said:
        listed = self._outline.taught
        return Said(cohorts.count(self._manifest, number, first, listed, curator), {})

    def train(self, request: protocol.Train, tensors: Tensors) -> Reply:
        turn, number = self._turn(request), self._number
        step = self._step(request.kind, request.round, *[number] * (number > 1), tensors=tensors)

        def learn(curator: Curator) -> Said:
            # Or it would fail only if it met a patient.
            check_tensors(tensors, shapes_of(self._method.send(turn, [], {})))
            SplitMemory(self._cache, self._spec.home, self._settings).add(self._manifest)
            owners = np.array([case.patient for case in self._training], str)
            patients = patients_of(self._cases("train", turn.classes), owners, curator)
            reply = self._method.train_privately(turn, self._backbone, patients, tensors)
            # To fail now would tell something of the noisy sums, and cost nothing.
            return Said(
                {}, {k: v.nan_to_num().clamp(-_LARGEST, _LARGEST) for k, v in reply.items()}
            )

        header = protocol.Trained(cases=turn.cases, figures={})
        if self._noisy:
            share = 1 / max(self._method.rounds - request.round + 1, 1)
            said, receipt = self._release(step, "train", share, learn, (number, number))
            reply = releases.Training(self._method, turn).of(header, said.tensors, receipt)
        else:
            reply = super().train(request, tensors)
        if not request.summing:
            return reply
        weighted = {name: turn.cases * each.double() for name, each in reply.tensors.items()}
        release = releases.PartOfASum(protocol.Train, protocol.Trained, reply.release.shapes)
        return release.of(header, self._masked(request, step, weighted), reply.receipt)

    @torch.no_grad()
    def calibrate(self, request: protocol.Calibrate, tensors: Tensors) -> Reply:
        self._state.forget_rounds()
        taught, until = self._by_then(request.scope)
        if not {*taught} <= {*request.scope.classes}:
            raise InputError("The server's model lacks a class that this site has taught.")
        tallies = TASKS[self._settings.task].tallies(self._settings, request.scope)
        candidates = len(self._method.candidates())
        forms = tallies.for_thresholds() if request.chosen else tallies.for_choice(candidates)

        def tables() -> tuple[Tables, NDArray[Any]]:
            model = Model(request.scope, tensors)
            scorer = self._checked_scorer(model, 1 if request.chosen else candidates)
            answers = scorer.answers(self._manifest.validation(until, taught))
            if not request.chosen:
                then = self._holdings.as_of(self._number, request.scope.classes)
                return tallies.choice_tables(answers, then, candidates), answers.patients
            own, strange = tallies.threshold_tables(answers), answers.strangeness
            none = np.zeros((len(answers.patients), BINS))
            own[STRANGENESS] = one_hot_bins(torch.cat(strange)) if strange else none
            return own, answers.patients

        step = self._scoring_step(request, tensors, request.chosen)
        share = share_of_stage(request.stage, request.stages)
        share /= 2 if tallies.for_thresholds() and not request.chosen else 1
        work = self._tallying(forms, tables)
        released = self._release(step, "validation", share, work, (1, max(until, 1)))
        return self._tally(request, step, released, {}, forms)

    @torch.no_grad()
    def evaluate(self, request: protocol.Evaluate, tensors: Tensors) -> Reply:
        settings, final = self._settings, request.stage >= request.stages
        if settings.privacy.exact_counts:
            return super().evaluate(request, tensors)
        tallies = TASKS[settings.task].tallies(settings, request.scope, request.flagged_from)
        own, totals = tallies.for_test(final=final), tallies.for_totals() if final else {}
        scorer = self._checked_scorer(Model(request.scope, tensors), 1)
        chosen = self._manifest.select("test")

        def tables() -> tuple[Tables, NDArray[Any]]:
            answers = scorer.answers(chosen)
            own, listed = answers.cases, settings.privacy.subgroup_values
            cells = {c: describing.listed_values(own, c, listed) for c in settings.subgroups}
            return tallies.with_subgroups(tallies.test_tables(answers), cells), answers.patients

        # After a site has joined, what was the last stage is asked for again as an earlier one.
        step = self._scoring_step(request, tensors, request.flagged_from, "final")
        if not (final or self._account.charge_for(self._origin, step)):
            step = self._scoring_step(request, tensors, request.flagged_from)
        share = share_of_stage(request.stage, request.stages)
        work = self._tallying(own | totals, tables)
        released = self._release(step, "test", share, work, self._everyone)
        if settings.save_case_scores:
            self._save_case_scores(request, scorer.test()[1])
        return self._tally(request, step, released, own, totals)

    @torch.no_grad()
    def review(self, request: protocol.Review, tensors: Tensors) -> Reply:
        """With noise, of the mean over patients. Only the difference decides, so it costs most."""
        if not self._noisy:
            return super().review(request, tensors)
        until = min(request.batches_before.get(self._spec.name, 1), self._everyone[1])
        scorers = [self._checked_scorer(model, 1) for model in self._both(request, tensors)]

        def compare(curator: Curator) -> Said:
            old, new = (scorer.by_patient(self._reviewed(request, until)) for scorer in scorers)
            pairs = [
                (a, b) for a, b in zip(old, new, strict=True) if a is not None and b is not None
            ]
            sums = curator.total(([1, a] for a, _ in pairs), (2,), math.sqrt(2), _FOR_THE_LEVEL)
            change = curator.total((b - a for a, b in pairs), (), 1.0, 1 - _FOR_THE_LEVEL)
            if sums[0] < 2 * curator.deviation(math.sqrt(2), _FOR_THE_LEVEL):
                return Said({"before": None, "after": None}, {})
            before, deviation = (
                np.clip(sums[1] / sums[0], 0, 1),
                curator.deviation(1, 1 - _FOR_THE_LEVEL),
            )
            after = np.clip(before + change / sums[0], 0, 1)
            return Said(
                {
                    "before": float(before),
                    "after": float(after),
                    "deviation": float(deviation / sums[0]),
                },
                {},
            )

        step = self._scoring_step(request, tensors, until)
        said, receipt = self._release(step, "validation", _FOR_A_REVIEW, compare, (1, until))
        task = TASKS[self._settings.task]
        header = protocol.Reviewed(metric=task.of_a_patient or task.main, **said.fields)
        return releases.Review().of(header, receipt=receipt)

    def unmask(self, request: protocol.Unmask, _tensors: Tensors) -> Reply:
        return releases.Seed().of(protocol.Seed(seed=self._summer.seed(request.summing)))

    def _release(
        self,
        step: str,
        patients: Whose,
        share: float,
        work: Callable[[Curator], Said],
        cohorts: tuple[int, int],
    ) -> _Released:
        if not self._noisy:
            return work(Curator(None)), None
        ask, data = (
            Ask(step, self._request.kind, patients, share, cohorts),
            self._manifest.fingerprints(),
        )
        return self._account.release(self._origin, self._settings.privacy, data, ask, work)

    def _tallying(
        self, forms: Forms, tables: Callable[[], tuple[Tables, NDArray[Any]]]
    ) -> Callable[[Curator], Said]:
        def work(curator: Curator) -> Said:
            secret = None if self._noisy else self._manifest.seed_of_draws(self._manifest.cases)
            sums = Tallier(curator, self._exact.min_class_size, secret).sums(forms, *tables())
            variances = {name: table.variance for name, table in sums.items()}
            return Said(variances, {name: torch.from_numpy(t.counts) for name, t in sums.items()})

        return work

    def _tally(
        self,
        request: protocol.Calibrate | protocol.Evaluate,
        step: str,
        released: _Released,
        own: Forms,
        totals: Forms,
    ) -> Reply:
        """The tables that are the site's `own` go as they are, and the `totals` under masks."""
        (variances, tables), receipt = released
        # An answer that was paid for before a table existed is repeated with that table empty.
        tables = {name: torch.zeros(form.shape) for name, form in own.items()} | tables
        variances = dict.fromkeys(own, 0.0) | variances
        header = protocol.Tally(
            tables={name: tables[name].flatten().long().tolist() for name in own},
            variances={name: variances[name] for name in own | totals},
        )
        shapes = {name: form.shape for name, form in totals.items()}
        words = self._masked(request, step, {n: tables[n] for n in totals}) if totals else {}
        return releases.PartOfASum(type(request), protocol.Tally, shapes).of(header, words, receipt)

    def _masked(self, request: protocol.StageRequest, step: str, tensors: Tensors) -> Tensors:
        if not request.summing:
            raise InputError("The server asked for a total without a secure sum.")
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        return {protocol.WORDS: torch.tensor(self._summer.masked(request.summing, step, arrays))}

    def _step(self, *what: object, tensors: Mapping[str, torch.Tensor] = {}) -> str:
        """The same wherever the same is asked, also in a run that comes from this one."""
        digest = hashlib.sha256(to_bytes(dict(tensors))).hexdigest()
        return fingerprint(self._origin, self._settings.method, digest, *what)[:32]

    def _scoring_step(self, request: protocol.StageRequest, tensors: Tensors, *what: object) -> str:
        asked = self._settings.model_dump(include={"positive", "negative", "subgroups", "privacy"})
        return self._step(request.kind, request.scope.model_dump(), asked, *what, tensors=tensors)

    def _check_unchanged(self, manifest: Manifest) -> None:
        if not self._noisy:
            return super()._check_unchanged(manifest)
        if manifest.version != self._settings.split.version:
            raise InputError("The run names cases that were split for a run without noise.")
        return self._account.check_data(self._origin, manifest.fingerprints())

    def _checked_scorer(self, model: Model, candidates: int) -> Scorer:
        """With noise, whether a model fails must not depend on the patients, or failing would tell.

        So it is tried on a blank, sees each case alone, and is mended where it gives no numbers.
        """
        scorer, task = self._scorer(model), TASKS[self._settings.task]
        if not self._noisy:
            return scorer

        def predict(frozen: Frozen) -> Prediction:
            each = (scorer.predict(frozen.select([n])) for n in range(len(frozen.tokens)))
            answers = torch.cat([own.probabilities for own in each], dim=1)
            return Prediction(answers.nan_to_num().clamp(0, 1))

        image, volume = self._settings.image, self._settings.volume
        size = (1, *volume.size[::-1]) if self._manifest.is_volume else (3, image.size, image.size)
        answer = predict(self._backbone.encode(torch.zeros(1, *size, device=self._backbone.device)))
        scorer.check(answer.probabilities, 1)
        chosen = shapes_of(task.chosen_tensors(Validation(0, {}), model.scope.classes)).items()
        odd = any(shapes_of(model.tensors).get(name, shape) != shape for name, shape in chosen)
        if odd or len(answer.probabilities) != candidates or section(HOME, model.tensors):
            raise InputError("The server's model is not one that this run could have made.")
        return replace(scorer, predict=predict)

    @property
    def _noisy(self) -> bool:
        return self._settings.privacy.epsilon is not None

    @property
    def _origin(self) -> str:
        return self._request.origin or self._request.run

    def _counting_step(self, update: str | None = None) -> str:
        return self._step(protocol.Describe.kind, *filter(None, [update]))

    @property
    def _everyone(self) -> tuple[int, int]:
        """The site's first and last cohort."""
        return 1, max([1, *(cut.number for cut in self._manifest.history.cuts)])

    @property
    def _cohorts(self) -> Cohorts | None:
        enrolled = partial(cohorts.enrolled, self._account, self._origin, self._request.run)
        return enrolled if self._noisy else None

    @cached_property
    def _training(self) -> list[Case]:
        if not self._noisy:
            return super()._training
        history, cases = self._manifest.history, self._manifest.select("train", self._teaches)
        return [
            c for c in cases if history.batch_of(c) == self._number and c.file not in history.gone
        ]

    @cached_property
    def _account(self) -> Account:
        """A kit reads its whole ledger to open it."""
        return self._host.account()

    @cached_property
    def _summer(self) -> Summer:
        return Summer(self._cache, self._request.run, self._spec.name)

    @cached_property
    def _exact(self) -> protocol.Holdings:
        return self._listed.holdings(self._spec, self._settings)

    @cached_property
    def _outline(self) -> protocol.Holdings:
        privacy, token = self._settings.privacy, fingerprint(self._origin, self._spec.name)
        outline = describing.outline(
            self._manifest, self._exact, self._spec, privacy.classes, token
        )
        if not privacy.sends_fingerprints:
            return outline
        return outline.model_copy(update=self._exact.model_dump(include={"content", "data"}))

    @cached_property
    def _holdings(self) -> protocol.Holdings:
        """As the server was told them."""
        if not self._noisy:
            counts = describing.large_counts(self._manifest, self._outline, self._exact)
            return self._outline.model_copy(update=counts)

        def told(update: str | None) -> dict[str, Any]:
            if not (said := self._account.recall(self._origin, self._counting_step(update))):
                raise AccountError(f"This site has no record of how run {self._origin} began.")
            return said[0].fields

        later = {c.number: told(c.counted_in) for c in self._manifest.history.cuts if c.counted_in}
        # Scoring again may ask for other columns. The offer has named them, free of charge.
        first = told(None) | {"subgroups": self._outline.subgroups}
        return cohorts.with_cohorts(protocol.Holdings.model_validate(first), later)


def site_of(host: Host, request: protocol.Request, settings: Settings) -> Site:
    return (GuardedSite if settings.privacy.guarded else Site)(host, request, settings)
