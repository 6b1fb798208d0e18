"""Score the answers that `predict` gives on a hospital's labelled cases."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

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
from fedsim.metrics.subgroups import large_groups
from fedsim.privacy.guarantee import guarantee
from fedsim.settings.sections import Settings
from fedsim.tasks.scores import TaskScores
from sites.inference.evaluate.calibration import calibration
from sites.inference.evaluate.judging import (
    Answered,
    Judged,
    Part,
    Track,
    answer,
    judge,
    prevalence_for,
)
from sites.inference.evaluate.own_data import Choices, OwnData, own_data
from sites.inference.evaluate.threshold import check_target, local_threshold
from sites.inference.evaluate.verdict import NOT_FOR_BOTH
from sites.inference.trained import TrainedModel

FORMAT = 1


class Evaluated(NamedTuple):
    result: Scores
    """It names no file or patient. docs/reference/models.md has the keys."""
    sites: list[Judged]


def evaluate(
    model: TrainedModel,
    folder: Path,
    choices: Choices,
    track: Track = iter,
    against: TrainedModel | None = None,
) -> Evaluated:
    """`folder` is one site, or a federation of several.

    With a model to hold it `against`, only the cases that both may be scored on count.
    """
    folder, own = folder.expanduser().resolve(), model.manifest
    if choices.sensitivity is not None:
        check_target(choices.sensitivity, model.settings)
    if against and against.task is not model.task:
        raise InputError(
            f"One model is for {model.task.name} and the other for {against.task.name}. Give "
            "--against a model for the same task."
        )
    if against and against.settings.by_case != model.settings.by_case:
        raise InputError(
            "One model answers for each case and the other for each image. Give --against a "
            "model with the same setting by_case."
        )
    data = own_data(model, folder, choices)
    theirs = against and own_data(against, folder, choices.for_another(), screening=False)
    answered, left_out = _answered(model, data, track)
    others = []
    if against and theirs:
        second = _answered(against, theirs, track)[0]
        answered, second, lost = _in_common(answered, second, folder)
        left_out += Counter({NOT_FOR_BOTH: lost})
        others = _judged(against, theirs, second)
    judged = _judged(model, data, answered)
    every = [each for site in judged for each in site.answered]
    labels = Counter(
        name
        for s in judged
        for each in s.answered
        for name in s.site.manifest.classes_of(each.case)
    )
    parts = {site.site.spec.name: site.part() for site in judged}
    pooled = scores_of(model, [*parts.values()]) | _subgroups(model, data.settings, judged)
    results = {"split_by_image": model.settings.split.by == "image"} | own.results
    result = {
        "format": FORMAT,
        "name": folder.name,
        "task": model.settings.task,
        "model": _about(own) | {"results": results},
        "positive": list(data.settings.positive),
        "negative": list(data.settings.negative),
        "new_classes": {
            label: n for label, n in sorted(labels.items()) if label not in own.classes
        },
        "left_out": dict(left_out),
        "unchecked": data.unchecked,
        "assumed": data.assumed,
        "series": dict(Counter(each.series for each in every if each.series)),
        "loops": sum(each.is_loop for each in every),
        "frame": "all" if model.scores_every_frame else model.settings.image.frame,
        "without_patient_id": _without_id(every),
        "comparison": compared(model, own.results[model.task.rows.key], pooled),
        "calibration": {s.site.spec.name: c for s in judged if (c := _calibration(model, s))},
        "local_threshold": choices.sensitivity
        and local_threshold(
            judged, own.classes, data.settings, choices.sensitivity, pooled["unit"]
        ),
        "against": against and theirs and _against(against, theirs, others, [*parts.values()]),
        "pooled": pooled,
        "sites": {
            name: scores_of(model, [part]) | _subgroups(model, data.settings, [site])
            for (name, part), site in zip(parts.items(), judged, strict=True)
        },
    }
    return Evaluated(result, judged)


def scores_of(model: TrainedModel, parts: Sequence[Part]) -> Scores:
    scorer, every = _scorer(model, parts), [each for part in parts for each in part.answered]
    scores = scorer.overall() | scorer.details(stored_threshold(model.manifest, model.settings))
    share, interval = unfamiliar_share([each.unfamiliar for each in every], scorer.patients)
    return scores | {
        "unfamiliar": share,
        "intervals": scores["intervals"] | {"unfamiliar": interval},
        "split_by_image": _without_id(every) > 0,
    }


def unfamiliar_share(flags: Sequence[bool | None], patients: int) -> Estimate:
    """Its interval is as if all of a patient's images were alike."""
    if None in flags:
        return Estimate(None, None)
    share = sum(map(bool, flags)) / len(flags)
    return Estimate(share, exact_interval(share, patients) if patients >= FEWEST_PATIENTS else None)


def _about(model: ModelManifest) -> Scores:
    about = model.model_dump(include={"run", "classes", "sites", "synthetic", "finished_at"})
    return about | {"privacy": model.warning or guarantee(model.settings)["statement"]}


def _answered(
    model: TrainedModel, data: OwnData, track: Track
) -> tuple[dict[str, list[Answered]], Counter[str]]:
    """By site; and why the other cases are left out."""
    found = {site.spec.name: answer(model, data.settings, site, track) for site in data.sites}
    read = sum(len(each.images) for own in found.values() for each in own)
    lost = sum(len(site.manifest.cases) for site in data.sites) - read
    return found, data.left_out + Counter(unreadable=lost)


def _in_common(
    ours: dict[str, list[Answered]], theirs: dict[str, list[Answered]], folder: Path
) -> tuple[dict[str, list[Answered]], dict[str, list[Answered]], int]:
    """Both without the cases that the other lacks, and how many of ours those are."""
    sides = ours, theirs
    files = [{(name, a.case.file) for name, own in side.items() for a in own} for side in sides]
    if not (both := files[0] & files[1]):
        raise InputError(
            f"No case in {folder} is new to both models, so they cannot be compared there. Give "
            "cases that neither has seen."
        )
    first, second = (
        {name: [a for a in own if (name, a.case.file) in both] for name, own in side.items()}
        for side in sides
    )
    return first, second, len(files[0] - both)


def _judged(model: TrainedModel, data: OwnData, by_site: dict[str, list[Answered]]) -> list[Judged]:
    return [
        judge(model, data.settings, site, own)
        for site in data.sites
        if (own := by_site[site.spec.name])
    ]


def _without_id(answered: Iterable[Answered]) -> int:
    return sum(not each.case.patient_id for each in answered)


def _scorer(model: TrainedModel, parts: Sequence[Part]) -> TaskScores:
    counts = [part.counts for part in parts]
    unnamed = _without_id(each for part in parts for each in part.answered)
    unit = unit_of(sum(c.cases for c in counts), unnamed, sum(c.patients for c in counts))
    one = "case" if model.settings.by_case else "image"
    return model.task.scorer(counts, unit.replace("image", one))


def _subgroups(model: TrainedModel, settings: Settings, sites: Sequence[Judged]) -> Scores:
    """The page may be handed on, so it has only the groups that a run would report."""
    cases = [(place, each.case) for place, site in enumerate(sites) for each in site.answered]
    origins = np.array([place for place, _ in cases])
    patients = np.array([f"{place}/{case.patient}" for place, case in cases])
    floor = max(settings.min_class_size, *(each.site.spec.min_class_size for each in sites))
    found = {}
    for name in settings.subgroups:
        values = np.array([dict(case.subgroups).get(name, "") for _, case in cases], dtype=str)
        groups = {}
        for value, members in large_groups(values, patients, floor).items():
            own = [(site, members[origins == place]) for place, site in enumerate(sites)]
            groups[value] = scores_of(model, [site.part(m) for site, m in own if m.any()])
        withheld = len(cases) - sum(each["n"] for each in groups.values())
        found[name] = {"groups": groups, "withheld": withheld}
    return {"subgroups": found}


def _against(
    other: TrainedModel, data: OwnData, judged: Sequence[Judged], ours: Sequence[Part]
) -> Scores:
    """Each change is from the `other` model to ours, on the same draws of the same patients."""
    parts = [site.part() for site in judged]
    before, after = _scorer(other, parts), _scorer(other, ours)
    return {
        "model": _about(other.manifest),
        "unchecked": data.unchecked,
        "assumed": data.assumed,
        "pooled": {k: v for k, v in scores_of(other, parts).items() if k != "screening"},
        "changes": after.changes(before, paired=True),
        "class_changes": after.class_changes(before, paired=True),
    }


def _calibration(model: TrainedModel, site: Judged) -> Scores | None:
    if not (prevalence := prevalence_for(model, site.site)):
        return None
    probabilities = np.array([each.probabilities for each in site.answered]).swapaxes(0, 1)[[0, 2]]
    return calibration([each.case.label for each in site.answered], probabilities, prevalence)


def compared(model: TrainedModel, there: Scores, here: Scores) -> Scores:
    """From the scores of each class `there` to here, in the mean over the learnt ones of both."""
    own, key = here[model.task.rows.key], model.task.rows.scores[0]
    shared = [
        name
        for name in sorted(model.manifest.classes)
        if all(side.get(name, {}).get(key) is not None for side in (own, there))
    ]
    before = [_at_least_exact(there[name], key) for name in shared]
    after = [estimate_in(own[name], key) for name in shared]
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
