"""What each hospital gets, and what it gains, from one run or from many.

The folds of a seed test different patients, so their counts are added up before anything is scored.
Seeds test the same patients again, so their scores are averaged, and so are their intervals.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

from fedsim.metrics import continual
from fedsim.metrics.changes import over_repeats, over_sites
from fedsim.metrics.intervals import FEWEST_PATIENTS, Estimate, Scores, estimate_in, mean_of
from fedsim.tasks.scores import TaskScores
from server.reporting.results import Results

ALONE = "local"
"""The method in which each hospital trains a model of its own."""
WORST, FORGETTING = "worst_site_balanced", "forgetting_balanced"


class OutOfFold:
    """One run, or the runs of one seed's folds."""

    def __init__(self, folds: Sequence[Results]) -> None:
        self._folds, self._plan, self._task = folds, folds[0].plan, folds[0].task

    @cached_property
    def sites(self) -> dict[str, TaskScores]:
        """Those that were tested at the end."""
        last = {name: self._at(self._folds[0].done, name) for name in self._plan.sites}
        return {name: scorer for name, scorer in last.items() if scorer}

    def scores(self) -> Scores:
        """Of the `sites`, and their plain `mean`."""
        each = {name: scorer.of_one_site() for name, scorer in self.sites.items()}
        keys = self._task.within_sites
        mean = {key: mean_of([site[key] for site in each.values()]) for key in keys}
        return {
            "mean": _flat(mean, sum(scorer.patients for scorer in self.sites.values())),
            "sites": {
                name: _flat({key: each[name][key] for key in keys}, scorer.patients)
                | {"too_few": scorer.too_few(), "estimated": self._folds[0].estimated}
                for name, scorer in self.sites.items()
            },
        }

    def summary(self) -> Scores:
        """What a run's summary says beside the means over sites, for a task that has such."""
        if not self._task.site_means:
            return {}
        if not all(fold.complete for fold in self._folds):
            return dict.fromkeys([WORST, FORGETTING])
        ends = {name: scorer.counted().value() for name, scorer in self.sites.items()}
        judged = {name: end for name, end in ends.items() if end is not None}
        worst = min(judged, key=judged.__getitem__, default=None)
        columns = [self._plan.newcomers(stage) for stage in self._plan.stages]
        matrix = [
            [self._value(stage, sites[0]) if sites else None for sites in columns]
            for stage in self._plan.stages
        ]
        return {
            WORST: worst and {"site": worst, "score": judged[worst]},
            FORGETTING: continual.forgetting(matrix, [1] * len(columns)),
        }

    def gain(self, before: "OutOfFold") -> Scores:
        """The change in the headline at the `sites` and in their `mean`, fold paired with fold."""
        names = [name for name in self.sites if name in before.sites]
        old, new = before.sites, self.sites
        paired = all(new[name].by_class().pairs_with(old[name].by_class()) for name in names)
        pairs = {name: (old[name].counted(), new[name].counted()) for name in names}
        return {
            "mean": over_sites(pairs.values(), paired=paired),
            "sites": {name: over_sites([pair], paired=paired) for name, pair in pairs.items()},
        }

    def _at(self, stage: int, site: str) -> TaskScores | None:
        parts = [part for fold in self._folds for part in fold.at(stage, [site]).values()]
        return self._task.scorer(parts) if parts else None

    def _value(self, stage: int, site: str) -> float | None:
        scorer = self._at(stage, site)
        return scorer.counted().value() if scorer else None


def mean_scores(seeds: Sequence[Scores]) -> Scores:
    """Of each seed's `scores`. `seeds` counts those that have a score, and `too_few` is of any."""

    def mean(parts: Sequence[Scores]) -> Scores:
        each = {
            key: [estimate_in(part, key) for part in parts if part[key] is not None]
            for key in parts[0]["intervals"]
        }
        means = {key: mean_of(given, len(given)) for key, given in each.items()}
        return _flat(means) | {"seeds": max(map(len, each.values()))}

    def too_few(parts: Sequence[Scores]) -> dict[str, int]:
        counts = (item for part in parts for item in (part["too_few"] or {}).items())
        return dict(sorted(dict(sorted(counts, reverse=True)).items()))

    return {
        "mean": mean([seed["mean"] for seed in seeds]),
        "sites": {
            name: mean(parts) | {"too_few": too_few(parts), "estimated": parts[0]["estimated"]}
            for name, parts in _by_site(seeds).items()
        },
    }


def mean_gain(seeds: Sequence[Scores]) -> Scores:
    """Of each seed's `gain`."""
    return {
        "mean": over_repeats([seed["mean"] for seed in seeds]),
        "sites": {name: over_repeats(parts) for name, parts in _by_site(seeds).items()},
    }


def _by_site(seeds: Sequence[Scores]) -> dict[str, list[Scores]]:
    sites: dict[str, list[Scores]] = {}
    for seed in seeds:
        for name, scores in seed["sites"].items():
            sites.setdefault(name, []).append(scores)
    return sites


def _flat(estimates: Mapping[str, Estimate], patients: int = FEWEST_PATIENTS) -> Scores:
    enough = patients >= FEWEST_PATIENTS
    return {key: each.value for key, each in estimates.items()} | {
        "intervals": {key: each.interval if enough else None for key, each in estimates.items()},
    }
