"""What `predict` answers on a site's labelled cases, and the counts of any part of them."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fedsim.errors import InputError
from fedsim.protocol import ClassCounts
from fedsim.settings.sections import Settings
from fedsim.tasks.classification import counting
from sites.catalogue.case import Case
from sites.catalogue.studies.joining import images_by_case, standing_for
from sites.client.scoring import Scorer
from sites.errors import DataError
from sites.features.dataset import Dataset
from sites.features.frozen import FeatureCache
from sites.imaging import Scan
from sites.imaging.limits import decode_each
from sites.inference.answer import Answer, Floats
from sites.inference.batches import answer_each, bare
from sites.inference.evaluate.own_data import SKIP_ADVICE, OwnSite
from sites.inference.prevalence import Prevalence
from sites.inference.trained import TrainedModel, problem_with

Track = Callable[[Sequence[Case]], Iterable[Case]]
"""Hands cases on, and may show how far they are."""


class Answered(NamedTuple):
    case: Case
    images: list[Case]
    """All that `case` stands for."""
    series: str | None
    is_loop: bool
    probabilities: Sequence[Sequence[float]] = ()
    """[3, classes]: the answer's, its most suspicious frame's, and the first weighted."""
    unfamiliar: bool | None = None
    style: Floats | None = None


class Part(NamedTuple):
    """Some cases of one site."""

    answered: list[Answered]
    counts: Any


class Judged(NamedTuple):
    site: OwnSite
    answered: list[Answered]
    counts: Callable[[NDArray[np.bool_]], Any]
    header: list[str]
    rows: list[list[list[Any]]]
    """For each case its rows under `header`."""

    def part(self, among: NDArray[np.bool_] | None = None) -> Part:
        among = np.ones(len(self.answered), dtype=bool) if among is None else among
        return Part(list(compress(self.answered, among)), self.counts(among))


def prevalence_for(model: TrainedModel, site: OwnSite) -> Prevalence | None:
    """What the user gave, or the model knows of a site of this name. Its cases give none."""
    return model.prevalence or model.site_prevalences.get(site.spec.name)


def answer(model: TrainedModel, settings: Settings, site: OwnSite, track: Track) -> list[Answered]:
    """The cases that get an answer. With masks or findings they are only let in, for now."""
    prevalence, frames, problems = prevalence_for(model, site), {}, []
    cases, series = site.manifest.cases, dict[str, str | None]()

    def read(case: Case) -> Scan:
        series[case.file] = site.series_of(case)
        return model.read(case, site.spec.path)

    def only_read(case: Case) -> int | Exception:
        try:
            return read(case).frames
        except (InputError, FloatingPointError) as error:
            return bare(error)

    at_once = model.task.has_one_class
    outcomes = answer_each(model, cases, read) if at_once else decode_each(cases, only_read)
    said: dict[str, Answer] = {}
    for case, outcome in zip(track(cases), outcomes, strict=True):
        if isinstance(outcome, MemoryError):  # No fault of the file, so it is never skipped.
            raise outcome
        if isinstance(outcome, Exception):
            problems.append(problem_with(site.spec.path / case.file, outcome))
        elif isinstance(outcome, int):
            frames[case.file] = outcome
        else:
            frames[case.file], said[case.file] = outcome[0].frames, outcome[1]
    refuse_or_skip(problems, skip=settings.skip_bad_files, others=bool(frames))

    def answered(images: list[Case]) -> Answered:
        names = ", ".join(sorted({name for c in images if (name := series[c.file])})) or None
        is_loop = any(frames[c.file] > 1 for c in images)
        let_in = Answered(standing_for(images), images, names, is_loop)
        if not at_once:
            return let_in
        own = model.joined([said[c.file] for c in images])
        rows = own.probabilities, own.worst, own.weighted(prevalence).probabilities
        each = [list((row or {}).values()) for row in rows]
        return let_in._replace(probabilities=each, unfamiliar=own.unfamiliar, style=own.style)

    return [*map(answered, images_by_case(case for case in cases if case.file in frames))]


def judge(
    model: TrainedModel, settings: Settings, site: OwnSite, answered: list[Answered]
) -> Judged:
    """Two models that have answered the same cases meet the same draws of patients."""
    return (_judge_classes if model.task.has_one_class else _judge_as_a_run)(
        model, settings, site, answered
    )


def refuse_or_skip(problems: list[str], *, skip: bool, others: bool) -> None:
    """`others` says whether any case has got an answer."""
    if problems and not (skip and others):
        raise DataError(problems, SKIP_ADVICE if others else "")
    for problem in problems:
        logging.getLogger("sites").warning("Skipped: %s", problem)


def _judge_classes(
    model: TrainedModel, settings: Settings, site: OwnSite, answered: list[Answered]
) -> Judged:
    cases, classes = [each.case for each in answered], model.manifest.classes
    labels = np.array([case.label for case in cases], dtype=str)
    patients = np.unique([case.patient for case in cases], return_inverse=True)[1]
    mean, worst, weighted = np.array([each.probabilities for each in answered]).swapaxes(0, 1)
    seed, given = site.manifest.seed_of_draws(cases), np.array(classes)[mean.argmax(1)]

    def count(among: NDArray[np.bool_]) -> ClassCounts:
        true, whose = labels[among], patients[among]
        counts = counting.class_counts(true, mean[among], classes, whose, seed)
        counts = model.task.counted(counts, true, given[among], whose, seed, settings)
        if not settings.positive:
            return counts
        sides = settings.positive, settings.negative
        ranking = counting.patient_ranking(true, worst[among], classes, whose, *sides)
        return counts.model_copy(update={"screening": ranking})

    header = ["label", "answer", *(f"p({name})" for name in classes)]
    columns = [labels, given, *weighted.T]
    if settings.positive:
        header.append("suspicion")
        columns.append(worst[:, np.isin(classes, settings.positive)].sum(1))
    rows = [[list(row)] for row in zip(*(each.tolist() for each in columns), strict=True)]
    return Judged(site, answered, count, header, rows)


@torch.no_grad()
def _judge_as_a_run(
    model: TrainedModel, settings: Settings, site: OwnSite, answered: list[Answered]
) -> Judged:
    """Features are patient data, so they last no longer than they are needed."""
    cases = [replace(image, split="test") for each in answered for image in each.images]
    manifest = site.manifest.model_copy(update={"cases": cases})
    with TemporaryDirectory() as scratch:
        features = FeatureCache(Path(scratch), site.spec.path, model.backbone, settings)
        data = Dataset(site.spec.path, manifest, features, settings)
        answers = Scorer(data, model.model, model.predictor, settings).answers(cases)
        judgement = model.task.judge(answers, settings, manifest.seed_of_draws(cases))
        if answers.strangeness:
            flags = map(model.is_unfamiliar, torch.cat(answers.strangeness).numpy()[:, None])
            answered = [a._replace(unfamiliar=f) for a, f in zip(answered, flags, strict=True)]
        if model.knows_styles:
            batches = data.cases(cases, sorted(answers.held()[0])).each(
                lambda f, _: model.styles(f)
            )
            of_images = torch.cat([each.cpu() for each in batches if each is not None])
            styles = answers.by_case(of_images).numpy()
            answered = [a._replace(style=s) for a, s in zip(answered, styles, strict=True)]
    return Judged(site, answered, judgement.counts, judgement.header, judgement.rows)
