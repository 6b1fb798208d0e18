"""An external validation's result, derived from its runs. Nothing here imports torch.

The workspace keeps only which runs it had, so the result goes when any of them is deleted.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime

from pydantic import BaseModel, Field, ValidationError

from fedsim.io.files import write_atomically
from fedsim.methods.registry import method_name
from fedsim.tasks import Task
from server.compare.validation import sentences
from server.reporting.hospitals import Standing, mean_gain, mean_scores
from server.reporting.reports import Report, build_report, results_of
from server.reporting.scores import Test
from server.store import Workspace

_FORMAT, _FOLDER = 1, "validations"
MODELS = ("external", "alone", "joined")
CHANGES = {
    "against_alone": ("alone", "external"),
    "on_joining": ("external", "joined"),
    "gain": ("alone", "joined"),
}
"""From the first model to the second."""


class Hospital(BaseModel):
    name: str
    sites: list[str]


class Repeat(BaseModel):
    """The runs of one seed and fold."""

    seed: int
    left_out: list[str]
    """For each hospital, the one in which it comes last."""
    alone: str


class Runs(BaseModel):
    created: datetime
    hospitals: list[Hospital]
    repeats: list[Repeat] = Field(min_length=1)
    failed: list[str]

    @property
    def ids(self) -> list[str]:
        return [run for repeat in self.repeats for run in (*repeat.left_out, repeat.alone)]


def store(workspace: Workspace, name: str, runs: Runs) -> None:
    (folder := workspace.folder / _FOLDER).mkdir(parents=True, exist_ok=True)
    write_atomically(folder / f"{name}.json", runs.model_dump_json().encode())


def latest_validation(workspace: Workspace, run_id: str | None = None) -> Report | None:
    """What `fedsim validate --json` last printed, as far as its runs are still there.

    Given a run, only a validation of the same federation, task and method counts.
    """
    found, known = [], set(workspace.run_ids())
    for path in (workspace.folder / _FOLDER).glob("*.json"):
        with suppress(OSError, ValidationError):  # The command writes it anew.
            found.append(Runs.model_validate_json(path.read_bytes()))
    for runs in sorted(found, key=lambda runs: runs.created, reverse=True):
        if known.issuperset(runs.ids) and (
            run_id is None or _subject(workspace, run_id) == _subject(workspace, runs.ids[0])
        ):
            return derive(workspace, runs)
    return None


def _subject(workspace: Workspace, run_id: str) -> list[object]:
    run = workspace.load(run_id)
    return [run.federation.get("name"), *map(run.settings.get, ("task", "method"))]


def derive(workspace: Workspace, runs: Runs) -> Report:
    """docs/reference/validation.md has the keys."""
    tests: dict[int, dict[str, dict[str, list[Test]]]] = defaultdict(
        lambda: {model: defaultdict(list) for model in MODELS}
    )
    taught: dict[str, Counter[str]] = defaultdict(Counter)
    others, names = {}, {}
    for repeat in runs.repeats:
        alone = results_of(workspace, repeat.alone)
        for hospital, run_id in zip(runs.hospitals, repeat.left_out, strict=True):
            own = results_of(workspace, run_id)
            waiting = min(own.plan.first_turn[site] for site in hospital.sites) - 1
            moments = (own, waiting), (alone, alone.done), (own, own.done)
            for name in hospital.sites:
                for model, (results, stage) in zip(MODELS, moments, strict=True):
                    tests[repeat.seed][model][name].append(results.test(stage, [name]))
                taught[name].update(own.plan.scope(waiting).classes)
                others[name], names[name] = own.plan.joined(waiting), hospital.name
    task, first = alone.task, build_report(workspace, runs.ids[0])
    seeds = [{m: Standing(task, own) for m, own in each.items()} for each in tests.values()]
    parts = {model: mean_scores([seed[model].scores() for seed in seeds]) for model in MODELS}
    parts |= _changes(seeds, [{} for _ in seeds])
    count = len(runs.repeats)
    sites = {name: _at(parts, name) for name in parts["external"]["sites"]}
    known = {name: {c for c, n in taught[name].items() if n == count} for name in sites}
    shared = _changes(seeds, [_enough(task, seed["external"], known) for seed in seeds])
    for name, site in sites.items():
        scorers = [seed["external"].sites[name] for seed in seeds]
        unmet = sorted(site["external"]["classes"].keys() - known[name])
        counts = any({*unmet} & {*scorer.counted().names} for scorer in scorers)
        site |= {"hospital": names[name], "taught_by": others[name], "unit": scorers[0].unit}
        site["units"] = round(sum(scorer.patients for scorer in scorers) / len(scorers))
        site["unmet"] = {label: count - taught[name][label] for label in unmet}
        site["shared"] = _at(shared, name) if counts else None
    validation = {
        "format": _FORMAT,
        "created": runs.created.isoformat(timespec="seconds"),
        **{key: first[key] for key in ("federation", "synthetic", "task", "privacy")},
        "method": method_name(first["method"]),
        "score": task.headline,
        "positive": first["settings"]["positive"],
        "split_by_image": first["split_by_image"],
        "seeds": list(tests),
        "folds": first["fold"] and first["fold"]["of"],
        "repeats": [repeat.model_dump() for repeat in runs.repeats],
        "failed": runs.failed,
        "sites": sites,
        "mean": {key: part["mean"] for key, part in parts.items()},
    }
    for name, site in sites.items():
        site["sentences"] = sentences.of_site(validation, name)
    unchosen = any(
        test.threshold and test.threshold.bin is None
        for seed in tests.values()
        for model in seed.values()
        for own in model.values()
        for test in own
    )
    notes = sentences.notes(validation, first, without_threshold=unchosen)
    return validation | {"summary": sentences.summary(validation), "notes": notes}


def _changes(
    seeds: Sequence[Mapping[str, Standing]], among: Sequence[Mapping[str, set[str]]]
) -> dict[str, Report]:
    both = list(zip(seeds, among, strict=True))
    return {
        key: mean_gain([seed[after].gain(seed[before], classes) for seed, classes in both])
        for key, (before, after) in CHANGES.items()
    }


def _enough(task: Task, seed: Standing, known: Mapping[str, set[str]]) -> dict[str, set[str]]:
    """The `known` classes that count at each site. One diagnosis alone cannot be judged."""
    counted = {name: own & {*seed.sites[name].counted().names} for name, own in known.items()}
    fewest = 2 if task.site_means else 1
    return {name: own if len(own) >= fewest else set() for name, own in counted.items()}


def _at(parts: Mapping[str, Report], site: str) -> Report:
    return {key: part["sites"][site] for key, part in parts.items()}
