"""Hold each period's images against what the model knows, and their labels against its tests."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedsim.errors import InputError, suggest
from fedsim.metrics.intervals import FEWEST_PATIENTS, Scores
from fedsim.statistics import drift
from sites.catalogue.case import Case
from sites.imaging import Scan
from sites.inference.answer import Floats
from sites.inference.batches import answer_each
from sites.inference.evaluate.evaluation import compared, scores_of, unfamiliar_share
from sites.inference.evaluate.judging import Judged, answer, judge, refuse_or_skip
from sites.inference.evaluate.own_data import AllSeenError, Choices, OwnData, own_data
from sites.inference.inputs import Input
from sites.inference.monitor import wording
from sites.inference.monitor.listing import Folder, Span, list_folders
from sites.inference.trained import TrainedModel, problem_with

FORMAT = 1
_MOSTLY = 0.75
"""A site's share of the nearest mixture, for the images to be like that one's."""
_OF_THE_UNLABELLED = ("unlabelled rows are left out", "are left out, as that names no class")

Track = Callable[[Sequence[Any]], Iterable[Any]]


class _Image(NamedTuple):
    patient: str
    is_named: bool
    span: Span | None
    style: Floats | None
    unfamiliar: bool | None
    place: tuple[int, int] | None = None
    """If it is labelled: which of the judged folders has it, and where."""


def watch(
    model: TrainedModel, folder: Path, site: str | None, choices: Choices, track: Track = iter
) -> Scores:
    """It names no file or patient. docs/reference/monitoring.md has the keys."""
    folder, own = folder.expanduser().resolve(), model.manifest
    if site is not None and site not in own.sites:
        raise InputError(f"The model has no site '{site}'. {suggest(site, own.sites)}")
    if own.finished_at and site not in (None, own.finished_at):
        raise InputError(f"This model was finished at {own.finished_at}. Leave out --site.")
    folders = list_folders(model, folder, choices.series)
    name = folder.name if folders[1:] else folders[0].spec.name
    site = site or own.finished_at or (name if name in own.sites else None)
    with _keeping_the_unlabelled():
        data = _labelled(model, folders, choices)
    images, judged, left_out = _images(model, folders, data, choices, track)
    floors = (model.settings.min_class_size, *(each.spec.min_class_size for each in folders))
    floor = max(drift.FEWEST_PATIENTS, *floors)
    groups = list(_periods(images, max(floor, FEWEST_PATIENTS)))
    periods = [_period(model, span, members, floor) for span, members in groups]
    looks = (each["looks"] for each in periods)
    like = site or next((e["like"] for e in looks if e["verdict"] == "familiar"), None)
    reference = _reference(model, like)
    for period, (_, members) in zip(periods, groups, strict=True):
        period["performance"] = _performance(model, judged, members, reference, floor)
        period["sentences"] = wording.sentences(period, model.task, floor)
    doubts = wording.Doubts(
        unnamed=not all(each.is_named for each in images),
        has_labels=bool(judged),
        pooled=reference[0] is None,
        unchecked=sorted({name for each in data for name in each.unchecked}),
        assumed=sorted({name for each in data for name in each.assumed}),
    )
    return {
        "format": FORMAT,
        "run": own.run,
        "name": site or name,
        "finished_at": own.finished_at,
        "task": model.task.name,
        "metric": model.task.rows.scores[0],
        "false_alarm_rate": drift.FALSE_ALARM_RATE,
        "fewest_patients": floor,
        "cautions": list(wording.cautions(model, bool(_taught(model)), doubts)),
        "left_out": dict(left_out),
        "periods": periods,
    }


@contextmanager
def _keeping_the_unlabelled() -> Iterator[None]:
    """The gate warns that they are left out, which here they are not."""

    def is_true(record: logging.LogRecord) -> bool:
        return not any(words in record.getMessage() for words in _OF_THE_UNLABELLED)

    (logger := logging.getLogger("sites")).addFilter(is_true)
    try:
        yield
    finally:
        logger.removeFilter(is_true)


def _labelled(model: TrainedModel, folders: list[Folder], choices: Choices) -> list[OwnData]:
    """Without the cases that the model has learnt from."""
    data, refusals = [], []
    for each in (each for each in folders if each.has_labels):
        try:
            data.append(own_data(model, each.spec.path, choices, screening=False, only=each.spec))
        except AllSeenError as error:
            data.append(error.data)
            refusals.append(error)
    if len(refusals) == len(folders) and not any(each.unlabelled for each in folders):
        raise refusals[0]
    return data


def _images(
    model: TrainedModel, folders: list[Folder], data: list[OwnData], choices: Choices, track: Track
) -> tuple[list[_Image], list[Judged], Counter[str]]:
    images, judged, left_out = [], list[Judged](), Counter[str]()
    by_name = {each.spec.name: each for each in folders}
    for own in data:
        left_out += own.left_out
        for site in own.sites:
            found = judge(model, own.settings, site, answer(model, own.settings, site, track))
            answered = sum(len(each.images) for each in found.answered)
            left_out["unreadable"] += len(site.manifest.cases) - answered
            images += [
                _image(by_name[site.spec.name], a.case, a.style, a.unfamiliar, (len(judged), at))
                for at, a in enumerate(found.answered)
                for _ in a.images
            ]
            judged.append(found)
    inputs, problems = [(each, one) for each in folders for one in each.unlabelled], []

    def read(item: tuple[Folder, Input]) -> Scan:
        if item[1].problem:
            raise InputError(item[1].problem)
        return model.read(item[1].case, item[0].spec.path)

    outcomes = answer_each(model, inputs, read)
    for (folder, (case, *_)), outcome in zip(track(inputs), outcomes, strict=True):
        if isinstance(outcome, MemoryError):
            raise outcome
        if isinstance(outcome, Exception):
            problems.append(problem_with(folder.spec.path / case.file, outcome))
        else:
            images.append(_image(folder, case, outcome[1].style, outcome[1].unfamiliar))
    refuse_or_skip(problems, skip=choices.skip_bad_files, others=bool(images))
    del left_out["unlabelled"]
    return images, judged, left_out + Counter(unreadable=len(problems))


def _image(
    folder: Folder,
    case: Case,
    style: Floats | None,
    unfamiliar: bool | None,
    place: tuple[int, int] | None = None,
) -> _Image:
    patient = case.patient if case.patient_id else f"{folder.spec.name}/{case.patient}"
    return _Image(patient, bool(case.patient_id), folder.span(case), style, unfamiliar, place)


def _patients(images: Iterable[_Image]) -> int:
    return len({each.patient for each in images})


def _periods(images: list[_Image], enough: int) -> Iterator[tuple[Span | None, list[_Image]]]:
    """A month of too few patients waits for the next. Beside months, a bare year is no date."""
    monthly = any(each.span and each.span[0] == each.span[1] for each in images)
    by_span, undated = defaultdict(list), []
    for each in images:
        if each.span and (each.span[0] == each.span[1] or not monthly):
            by_span[each.span].append(each)
        else:
            undated.append(each)
    spans, waiting = list[Span](), list[_Image]()
    for span in sorted(by_span):
        spans, waiting = [*spans, span], waiting + by_span[span]
        if _patients(waiting) >= enough or span == max(by_span):
            yield (spans[0][0], max(last for _, last in spans)), waiting
            spans, waiting = [], []
    if undated:
        yield None, undated


def _period(model: TrainedModel, span: Span | None, images: list[_Image], floor: int) -> Scores:
    return {
        "title": wording.title(span),
        "first": span and span[0],
        "last": span and span[1],
        "checked": datetime.now(UTC).astimezone().date().isoformat(),
        "images": len(images),
        "patients": _patients(images),
        "looks": _looks(model, images, floor),
    }


def _taught(model: TrainedModel) -> list[tuple[str, float]]:
    """The site of each mean style, and the patients behind it. A site has one for each adapter.

    Of an export that does not say, the test cases stand in. They are fewer, so it errs on the side
    of silence.
    """
    own = model.manifest
    sites = [own.finished_at] if own.finished_at else own.sites
    tensors = {} if own.finished_at else model.model.tensors
    owners = tensors["owners"].tolist() if "owners" in tensors else range(len(sites))
    shares = tensors["owned"].tolist() if "owners" in tensors else [1.0] * len(sites)
    if not model.knows_styles or len(model.familiar["means"]) != len(owners):
        return []
    patients = [own.taught_patients.get(name, own.results["n"] / len(sites)) for name in sites]
    return [(sites[at], share * patients[at]) for at, share in zip(owners, shares, strict=True)]


def _looks(model: TrainedModel, images: list[_Image], floor: int) -> Scores:
    found: Scores = dict.fromkeys(("shift", "interval", "limit", "like", "unfamiliar"))
    if (patients := _patients(images)) < floor:
        return found | {"verdict": "too_few"}
    share, bounds = unfamiliar_share([each.unfamiliar for each in images], patients)
    found |= {"verdict": "unknown", "unfamiliar": share}
    if taught := _taught(model):
        styles, owners = (
            np.array([getattr(e, key) for e in images]) for key in ("style", "patient")
        )
        named = all(each.is_named for each in images)
        shift = drift.measure_shift(
            model.familiar, [n for _, n in taught], styles, owners, named=named
        )
        found |= {"verdict": shift.verdict, "shift": shift.value, "interval": shift.interval}
        found["limit"] = shift.limit
        weights = dict.fromkeys((site for site, _ in taught), 0.0)
        for (site, _), weight in zip(taught, shift.sites, strict=True):
            weights[site] += weight
        if shift.verdict == "familiar" and max(weights.values()) >= _MOSTLY:
            found["like"] = max(weights, key=weights.__getitem__)
    if bounds and bounds[0] > drift.MOST_UNFAMILIAR:
        found |= {"verdict": "changed", "like": None}
    return found


def _reference(model: TrainedModel, site: str | None) -> tuple[str | None, Scores]:
    """Whose test results the labels are held against, and those. None stands for all the sites."""
    own = model.manifest
    pooled = own.results[model.task.rows.key]
    if own.finished_at or len(own.sites) == 1:
        return own.finished_at or own.sites[0], pooled
    return (site, own.site_results[site]) if site in own.site_results else (None, pooled)


def _performance(
    model: TrainedModel,
    judged: list[Judged],
    images: list[_Image],
    reference: tuple[str | None, Scores],
    floor: int,
) -> Scores | None:
    """Class by class, so that another mix of them changes nothing. None without labels."""
    among = [np.zeros(len(each.answered), dtype=bool) for each in judged]
    patients = defaultdict(set)
    for image in images:
        if image.place:
            (site, answered, *_), at = judged[image.place[0]], image.place[1]
            among[image.place[0]][at] = True
            for name in site.manifest.classes_of(answered[at].case):
                patients[name].add(image.patient)
    if not (
        parts := [each.part(own) for each, own in zip(judged, among, strict=True) if own.any()]
    ):
        return None
    rows, scores = model.task.rows, scores_of(model, parts)
    key, enough = rows.scores[0], {name for name, own in patients.items() if len(own) >= floor}
    there = {name: each for name, each in reference[1].items() if name in enough}
    change = compared(model, there, scores)
    return change | {
        "against": reference[0],
        "classes": {
            name: {
                "cases": scores[rows.key][name][rows.columns[0].key],
                "before": there[name][key],
                "after": scores[rows.key][name][key],
                "interval": scores[rows.key][name]["intervals"][key],
            }
            for name in change["classes"]
        },
        "new_classes": sorted(enough - {*model.manifest.classes}),
    }
