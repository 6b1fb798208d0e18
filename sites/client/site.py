"""A site's answer to each request. Built anew for every message, from the request and the disk."""

import platform
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import timm
import torch

import fedsim
from fedsim import protocol
from fedsim.backbone import Backbone, Cases, Clip, choose_device, joined, load_backbone
from fedsim.errors import InputError
from fedsim.io.files import write_atomically
from fedsim.methods.base import Method, Model, Turn, pooled_turn
from fedsim.methods.registry import build_method, method_fingerprint
from fedsim.metrics.intervals import FEWEST_OF_A_CLASS
from fedsim.settings.sections import BackboneSettings, Settings, VolumeSettings, ZeroShotSettings
from fedsim.statistics.moments import as_reply, measure, pool
from fedsim.tasks import TASKS
from fedsim.tensors import Tensors, section
from sites.cache.folder import cache_folder
from sites.cases.manifest import Manifest
from sites.cases.splits.memory import SplitMemory
from sites.cases.state import RunState, scores_folder
from sites.catalogue.case import SPLITS, Case, Split
from sites.client import memo, releases
from sites.client.kit import Host
from sites.client.releases import Reply
from sites.client.scoring import Scorer
from sites.errors import DataChangedError
from sites.features.dataset import Dataset
from sites.features.frozen import FeatureCache
from sites.features.head_start import HeadStart
from sites.features.preprocessing import preprocessing_fingerprint
from sites.gate import (
    Cohorts,
    Kept,
    admit_site,
    renewed,
    take_up,
)


def shared_backbone(settings: Settings, device: str) -> Backbone:
    """The backbone is frozen, so the sites that live in one process can share it."""
    return _backbones(settings.backbone, settings.image.size, settings.volume)(device)


def shared_clip(settings: Settings, device: str) -> Clip | None:
    return _clips(settings.zero_shot)(device) if settings.zero_shot.model else None


def release_backbone() -> None:
    _backbones.cache_clear()
    _clips.cache_clear()
    memo.forget()


@lru_cache(maxsize=1)
def _backbones(
    settings: BackboneSettings, size: int, volume: VolumeSettings
) -> Callable[[str], Backbone]:
    @lru_cache
    def on(device: str) -> Backbone:
        target = choose_device(device)
        return load_backbone(settings, size, volume).to(target)

    return on


@lru_cache(maxsize=1)
def _clips(settings: ZeroShotSettings) -> Callable[[str], Clip]:
    return lru_cache(lambda device: Clip(settings, choose_device(device)))


def described(holdings: protocol.Holdings, settings: Settings, device: str) -> protocol.Description:
    """With the software that would work on them. Raises for settings that it rules out."""
    backbone, clip = shared_backbone(settings, device), shared_clip(settings, device)
    method = build_method(settings, backbone.shape_for(is_volume=holdings.is_volume))
    # A newcomer may bring the first files that need it, and the others must not seem changed.
    image = settings.image.model_copy(update={"modality": None})
    return protocol.Description(
        **dict(holdings),
        libraries={"python": platform.python_version()}
        | {library.__name__: str(library.__version__) for library in (np, timm, torch)},
        software=protocol.Software(
            version=fedsim.__version__,
            weights=backbone.fingerprint,
            preprocessing=preprocessing_fingerprint(settings.model_copy(update={"image": image})),
            shape=method.shape,
            clip=clip.shape if clip else None,
            method=method_fingerprint(settings.method, imports=settings.backbone.version > 1),
        ),
    )


class Site:
    def __init__(self, host: Host, request: protocol.Request, settings: Settings) -> None:
        self._host, self._request, self._settings = host, request, settings
        self._spec, self._cache = spec, cache = host.site, cache_folder(host.cache)
        self._backbone = shared_backbone(settings, host.device)
        self._features = FeatureCache(cache / "features", spec.path, self._backbone, settings)
        self._state = RunState(cache, request.run, spec.name)

    def answer(self, tensors: Tensors) -> Reply:
        # Streams and pinned memory go by a thread's current card, which is otherwise the first.
        with torch.cuda.device(self._backbone.device.index or -1):
            return self.steps()[type(self._request)](self._request, tensors)

    def steps(self) -> dict[type[protocol.Request], Callable[[Any, Tensors], Reply]]:
        return {
            protocol.Describe: self.describe,
            protocol.Align: self.align,
            protocol.Train: self.train,
            protocol.Calibrate: self.calibrate,
            protocol.Evaluate: self.evaluate,
            protocol.Review: self.review,
        }

    def describe(self, request: protocol.Describe, _tensors: Tensors) -> Reply:
        self.take_up(request)
        header = described(self._holdings, self._settings, self._host.device)
        return releases.ExactDescription().of(header)

    def take_up(self, request: protocol.Opening, others: Sequence[Kept] = ()) -> None:
        """Go on with the cases that the site had in this run, or in its parent.

        In a simulation, new cases are also held against those of the `others`.
        """

        def brought_up_to_date(kept: Kept) -> Kept:
            shards = self._features.store(is_volume=kept.manifest.is_volume).shards
            shards.look_again()
            return renewed(
                kept, self._settings, self._cache, shards.__contains__, others, self._cohorts
            )

        take_up(
            request,
            self._spec,
            self._settings,
            self._cache,
            self._check_unchanged,
            brought_up_to_date,
        )

    @property
    def _cohorts(self) -> Cohorts | None:
        return None

    @torch.no_grad()
    def align(self, _request: protocol.Align, _tensors: Tensors) -> Reply:
        clip, chosen = shared_clip(self._settings, self._host.device), self._training
        if clip is None:
            raise InputError("The server asked for CLIP's sums, but zero_shot.model is not set.")
        cases, size, parts = self._data.cases(chosen, self._teaches), 256, []
        for start in range(0, len(chosen), size):
            indices = list(range(len(chosen))[start : start + size])
            theirs = self._data.clip_embeddings(chosen[start : start + size], clip)
            both = torch.cat([cases.load(indices).final.cpu(), theirs], dim=1)
            parts.append(measure(both, torch.zeros(len(both), dtype=torch.long), 1))
        release = releases.AlignmentSums(self._method.shape, clip.shape)
        return release.of(protocol.Trained(cases=len(chosen), figures={}), as_reply(pool(parts)))

    def train(self, request: protocol.Train, tensors: Tensors) -> Reply:
        state = self._state.before_round(request.stage, request.round)
        sites, turn = self._teachers(request)
        for site in sites if request.round == 1 else ():
            SplitMemory(self._cache, site._spec.home, self._settings).add(site._manifest)
        cases, validation = (
            joined([site._cases(split, turn.classes) for site in sites]) for split in SPLITS[:2]
        )
        result = self._method.train(turn, self._backbone, cases, validation, tensors, state)
        if not np.isfinite([*result.figures.values()]).all():
            raise FloatingPointError("the round's figures are not finite")
        self._state.save_round(request.stage, request.round, result.state)
        header = protocol.Trained(cases=len(cases), figures=result.figures)
        return releases.Training(self._method, turn).of(header, result.reply)

    @torch.no_grad()
    def calibrate(self, request: protocol.Calibrate, tensors: Tensors) -> Reply:
        # Only sites whose stage is committed are asked, so no round of ours will be retried.
        self._state.forget_rounds()
        taught, until = self._by_then(request.scope)
        scorer = replace(self._scorer(Model(request.scope, tensors)), until=until)
        if request.chosen:
            positives = protocol.Positives(histogram=scorer.validation_positives(taught))
            return releases.Positives().of(positives)
        sums = scorer.validate(taught, memo.candidates(self._method))
        return releases.ValidationSums(TASKS[self._settings.task]).of(sums)

    @torch.no_grad()
    def evaluate(self, request: protocol.Evaluate, tensors: Tensors) -> Reply:
        scorer, settings = self._scorer(Model(request.scope, tensors)), self._settings
        clip = shared_clip(settings, self._host.device)
        reply, case_scores = replace(scorer, flagged_from=request.flagged_from).test(clip)
        if settings.save_case_scores:
            self._save_case_scores(request, case_scores)
        return releases.TestCounts(TASKS[settings.task]).of(reply)

    @torch.no_grad()
    def review(self, request: protocol.Review, tensors: Tensors) -> Reply:
        cases = self._reviewed(request, request.batches_before.get(self._spec.name, 1))
        floor = max(self._holdings.min_class_size, FEWEST_OF_A_CLASS)
        if len({case.patient for case in cases}) < floor:  # The old images may be gone.
            cases = self._reviewed(request, sys.maxsize)
        metric, before, after = TASKS[self._settings.task].main, None, None
        if len({case.patient for case in cases}) >= floor:
            scorers = map(self._scorer, self._both(request, tensors))
            (metric, before), (_, after) = (scorer.headline(cases) for scorer in scorers)
        return releases.Review().of(protocol.Reviewed(metric=metric, before=before, after=after))

    def _both(self, request: protocol.Review, tensors: Tensors) -> list[Model]:
        scopes = {"before": request.before, "after": request.scope}
        return [Model(scope, section(name, tensors)) for name, scope in scopes.items()]

    def _reviewed(self, request: protocol.Review, until: int) -> list[Case]:
        """The cases from before the update, of classes that both models have. Otherwise a new
        class, or a batch whose labels are all wrong in one way, could hide the harm."""
        shared = {*request.before.classes} & {*request.scope.classes}
        return self._manifest.validation(until, [n for n in self._taught if n in shared])

    def _save_case_scores(self, request: protocol.Evaluate, text: Callable[[], str]) -> None:
        folder = scores_folder(self._cache, request.run, self._spec.name)
        write_atomically(folder / f"stage-{request.stage}.csv", text().encode())

    def _check_unchanged(self, manifest: Manifest) -> None:
        expected = self._request.data.get(self._spec.name)
        # The server hears of a change only from a description.
        opening = isinstance(self._request, protocol.Opening)
        if expected not in (None, *manifest.fingerprints()[: None if opening else 1]):
            raise DataChangedError(f"The data in {self._spec.path} has changed.")

    def _turn(self, request: protocol.Train) -> Turn:
        """As the server has it, from the site's description."""
        return Turn.of(self._spec.name, self._batch, request.stage, request.round, request.scope)

    def _cases(self, split: Split, classes: list[str]) -> Cases:
        held = self._manifest.validation(self._number, self._teaches)
        cases = self._data.cases(self._training if split == "train" else held, classes)
        return replace(cases, outlined=[name in self._teaches for name in classes])

    def _by_then(self, scope: protocol.Scope) -> tuple[list[str], int]:
        """The classes that the site had taught by its latest turn, and that turn's batch.

        No stage is calibrated on cases that came later.
        """
        then = self._holdings.as_of(self._number, scope.classes)
        done = [each.number for each in then.lessons if each.number <= self._number]
        return then.taught, max(done, default=0)

    def _teachers(self, request: protocol.Train) -> tuple[list["Site"], Turn]:
        """Whose cases this site trains on: its own, and for a method that pools also its peers'."""
        if not self._method.pools:
            return [self], self._turn(request)
        peers = sorted(self._spec.peers, key=lambda spec: spec.name)
        if set(request.scope.sites) - {self._spec.name} != {spec.name for spec in peers}:
            raise InputError(f"The method '{self._settings.method}' runs only in a simulation.")
        hosts = (self._host.model_copy(update={"site": spec}) for spec in peers)
        sites = [self, *(Site(host, request, self._settings) for host in hosts)]
        return sites, pooled_turn([site._turn(request) for site in sites])

    def _scorer(self, model: Model) -> Scorer:
        if self._method.told_site:
            model = replace(model, site=self._spec.name)
        predict = memo.predictor(self._method, self._backbone, model)
        return Scorer(self._data, model, predict, self._settings, self._holdings.min_class_size)

    @property
    def _manifest(self) -> Manifest:
        return self._listed.manifest

    @cached_property
    def _listed(self) -> memo.Listed:
        if stored := memo.listed(self._state):
            self._check_unchanged(stored.manifest)
            return stored
        _, manifest, pictures = admit_site(
            self._spec, self._settings, self._cache, HeadStart(self._features)
        )
        self._check_unchanged(manifest)
        self._state.save_manifest(manifest, pictures)
        return memo.Listed(manifest)

    @cached_property
    def _data(self) -> Dataset:
        request, spec = self._request, self._spec
        scoring = protocol.Calibrate, protocol.Evaluate, protocol.Review
        has_taught = isinstance(request, scoring) and spec.name in request.scope.sites
        return Dataset(spec.path, self._manifest, self._features, self._settings, has_taught)

    @cached_property
    def _method(self) -> Method[Any]:
        shape = self._backbone.shape_for(is_volume=self._manifest.is_volume)
        return build_method(self._settings, shape)

    @cached_property
    def _holdings(self) -> protocol.Holdings:
        return self._listed.holdings(self._spec, self._settings)

    @cached_property
    def _taught(self) -> list[str]:
        return self._holdings.taught

    @cached_property
    def _number(self) -> int:
        """Of the batch that the request is about."""
        return int(getattr(self._request, "batches", {}).get(self._spec.name, 1))

    @cached_property
    def _batch(self) -> protocol.Batch:
        for batch in self._holdings.lessons:
            if batch.number == self._number:
                return batch
        raise DataChangedError(f"{self._spec.name} has no batch {self._number} to teach.")

    @cached_property
    def _teaches(self) -> list[str]:
        return sorted(self._batch.train)

    @cached_property
    def _training(self) -> list[Case]:
        if not self._manifest.history.cuts:
            return self._manifest.select("train", self._teaches)
        lessons = self._manifest.lessons(self._holdings.min_class_size)
        cases = next(each.cases for each in lessons if each.cut.number == self._batch.number)
        return [
            case
            for case in cases
            if not self._manifest.has_one_class or case.label in self._teaches
        ]
