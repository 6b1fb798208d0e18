"""Score the answers that `predict` gives on a hospital's labelled cases."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from fedsim.errors import InputError
from fedsim.io.export import ModelManifest
from fedsim.metrics.changes import unpaired_mean
from fedsim.metrics.intervals import (
    FEWEST_PATIENTS,
    Estimate,
    Scores,
    estimate_in,
    exact_interval,
    unit_of,
)
from fedsim.metrics.ranking import EDGES
from fedsim.metrics.screening import Threshold
from fedsim.privacy.guarantee import guarantee
from fedsim.protocol import Evaluation
from fedsim.settings.sections import Settings
from fedsim.tasks.classification import counting
from sites.catalogue.case import Case
from sites.client.scoring import Scorer
from sites.errors import DataError
from sites.features.dataset import Dataset
from sites.features.frozen import FeatureCache
from sites.imaging import Scan
from sites.imaging.limits import decode_each
from sites.inference.batches import answer_each, bare
from sites.inference.evaluate.calibration import calibration
from sites.inference.evaluate.own_data import SKIP_ADVICE, Choices, OwnSite, own_data
from sites.inference.prevalence import Prevalence
from sites.inference.trained import TrainedModel, problem_with

FORMAT = 1
Track = Callable[[Sequence[Case]], Iterable[Case]]
"""Hands cases on, and may show how far they are."""


@dataclass
class _Judged:
    """The cases of a site that got an answer."""

    cases: list[Case] = field(default_factory=list)
    probabilities: list[list[list[float]]] = field(default_factory=list)
    """[cases, 3, classes]: the answer's, its most suspicious frame's, and the first weighted."""
    prevalence: Prevalence | None = None
    """What the user gave, or the model knows of a site of this name. These cases give none."""
    unfamiliar: list[bool | None] = field(default_factory=list)
    series: Counter[str] = field(default_factory=Counter)
    loops: int = 0
    counts: Any = None


def evaluate(model: TrainedModel, folder: Path, choices: Choices, track: Track = iter) -> Scores:
    """`folder` is one site, or a federation of several. docs/reference/models.md has the keys."""
    folder, own = folder.expanduser().resolve(), model.manifest
    data = own_data(model, folder, choices)
    judged = {site.spec.name: _judge(model, data.settings, site, track) for site in data.sites}
    labels, left_out = Counter[str](), data.left_out.copy()
    for site in data.sites:
        cases = judged[site.spec.name].cases
        labels.update(name for case in cases for name in site.manifest.classes_of(case))
        left_out += Counter(unreadable=len(site.manifest.cases) - len(cases))
    pooled, by_image = _scores(model, list(judged.values())), model.settings.split.by == "image"
    results = {"split_by_image": by_image} | own.results
    return {
        "format": FORMAT,
        "name": folder.name,
        "task": model.settings.task,
        "model": own.model_dump(include={"run", "classes", "sites", "synthetic", "finished_at"})
        | {"results": results, "privacy": own.warning or guarantee(own.settings)["statement"]},
        "positive": list(data.settings.positive),
        "negative": list(data.settings.negative),
        "new_classes": {
            label: n for label, n in sorted(labels.items()) if label not in own.classes
        },
        "left_out": dict(left_out),
        "unchecked": data.unchecked,
        "assumed": data.assumed,
        "series": dict(sum((each.series for each in judged.values()), Counter[str]())),
        "loops": sum(each.loops for each in judged.values()),
        "frame": "all" if model.scores_every_frame else model.settings.image.frame,
        "without_patient_id": _without_id(judged.values()),
        "comparison": _comparison(model, pooled),
        "calibration": {name: c for name, each in judged.items() if (c := _calibration(each))},
        "pooled": pooled,
        "sites": {name: _scores(model, [each]) for name, each in judged.items()},
    }


def _judge(model: TrainedModel, settings: Settings, site: OwnSite, track: Track) -> _Judged:
    prevalence = model.prevalence or model.site_prevalences.get(site.spec.name)
    judged, problems = _Judged(prevalence=prevalence), []
    cases, series = site.manifest.cases, dict[str, str | None]()

    def read(case: Case) -> Scan:
        series[case.file] = site.series_of(case)
        return model.read(case, site.spec.path)

    def only_read(case: Case) -> int | Exception:
        try:
            return read(case).frames
        except (InputError, FloatingPointError) as error:
            return bare(error)

    # Masks are counted from the features later on. Here their cases are only let in.
    has_masks = model.task.has_masks
    outcomes = decode_each(cases, only_read) if has_masks else answer_each(model, cases, read)
    for case, outcome in zip(track(cases), outcomes, strict=True):
        if isinstance(outcome, MemoryError):  # No fault of the file, so it is never skipped.
            raise outcome
        if isinstance(outcome, Exception):
            problems.append(problem_with(site.spec.path / case.file, outcome))
            continue
        if isinstance(outcome, tuple):
            scan, answer = outcome
            rows = answer.probabilities, answer.worst, answer.weighted(prevalence).probabilities
            judged.probabilities.append([list((row or {}).values()) for row in rows])
            judged.unfamiliar.append(answer.unfamiliar)
        judged.cases.append(case)
        judged.series.update(filter(None, [series[case.file]]))
        judged.loops += (outcome if isinstance(outcome, int) else scan.frames) > 1
    if problems and not (settings.skip_bad_files and judged.cases):
        raise DataError(problems, SKIP_ADVICE if judged.cases else "")
    for problem in problems:
        logging.getLogger("sites").warning("Skipped: %s", problem)
    count = _count_masks if model.task.has_masks else _count_classes
    judged.counts = count(model, settings, site, judged)
    return judged


def _count_classes(model: TrainedModel, settings: Settings, site: OwnSite, judged: _Judged) -> Any:
    cases, classes = judged.cases, model.manifest.classes
    labels = np.array([case.label for case in cases], dtype=str)
    patients = np.unique([case.patient for case in cases], return_inverse=True)[1]
    answered, worst, _ = np.array(judged.probabilities).swapaxes(0, 1)
    seed = site.manifest.seed_of_draws(cases)
    fields = dict(counting.class_counts(labels, answered, classes, patients, seed))
    if settings.positive:
        sides = settings.positive, settings.negative
        fields["screening"] = counting.patient_ranking(labels, worst, classes, patients, *sides)
    flags = [flag for flag in judged.unfamiliar if flag is not None]
    return Evaluation(**fields, unfamiliar=sum(flags) if flags else None)


@torch.no_grad()
def _count_masks(model: TrainedModel, settings: Settings, site: OwnSite, judged: _Judged) -> Any:
    """Features are patient data, so they last no longer than they are needed."""
    cases = [replace(case, split="test") for case in judged.cases]
    manifest = site.manifest.model_copy(update={"cases": cases})
    with TemporaryDirectory() as scratch:
        features = FeatureCache(Path(scratch), site.spec.path, model.backbone, settings)
        data = Dataset(site.spec.path, manifest, features, settings)
        return Scorer(data, model.model, model.predictor, settings).test()[0]


def _without_id(sites: Iterable[_Judged]) -> int:
    return sum(not case.patient_id for site in sites for case in site.cases)


def _scores(model: TrainedModel, sites: list[_Judged]) -> Scores:
    counts, unnamed = [site.counts for site in sites], _without_id(sites)
    unit = unit_of(sum(c.cases for c in counts), unnamed, sum(c.patients for c in counts))
    scorer = model.task.scorer(counts, unit)
    scores = scorer.overall() | scorer.details(stored_threshold(model.manifest, model.settings))
    share = interval = None
    if all(each.unfamiliar is not None for each in counts):
        share = sum(each.unfamiliar for each in counts) / scorer.cases
        # As if all of a patient's images were alike.
        enough = scorer.patients >= FEWEST_PATIENTS
        interval = exact_interval(share, scorer.patients) if enough else None
    intervals = scores["intervals"] | {"unfamiliar": interval}
    return scores | {"unfamiliar": share, "intervals": intervals, "split_by_image": unnamed > 0}


def _calibration(site: _Judged) -> Scores | None:
    if not (site.prevalence and site.cases):
        return None
    probabilities = np.array(site.probabilities).swapaxes(0, 1)[[0, 2]]
    return calibration([case.label for case in site.cases], probabilities, site.prevalence)


def _comparison(model: TrainedModel, here: Scores) -> Scores:
    """From the model's own sites to here, in the mean over the learnt classes that both have."""
    kind, key = model.task.rows.key, model.task.rows.scores[0]
    there = model.manifest.results
    shared = [
        name
        for name in sorted(model.manifest.classes)
        if all(side[kind].get(name, {}).get(key) is not None for side in (here, there))
    ]
    before = [_at_least_exact(there[kind][name], key) for name in shared]
    after = [estimate_in(here[kind][name], key) for name in shared]
    return {"classes": shared} | unpaired_mean(before, after)


def _at_least_exact(scores: Scores, key: str) -> Estimate:
    """Format 1 holds intervals of sensitivity that can be narrower than the exact ones."""
    value, interval = estimate_in(scores, key)
    if value is None or not interval or key != "sensitivity":
        return Estimate(value, interval)
    low, high = exact_interval(value, scores["n"])
    return Estimate(value, [min(low, interval[0]), max(high, interval[1])])


def stored_threshold(model: ModelManifest, settings: Settings) -> Threshold | None:
    """The run's own, from its validation patients. These cases choose nothing."""
    if (probability := model.screening_threshold) is None:
        return None
    nearest = int(np.abs(EDGES - probability).argmin())
    return Threshold(settings.target_sensitivity, nearest, patients=0)
