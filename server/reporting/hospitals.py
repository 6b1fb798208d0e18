"""What each hospital gets, and what it gains, from one run or from many.

The folds of a seed test different patients, so their counts are added up before anything is scored.
Seeds test the same patients again, so their scores are averaged, and so are their intervals.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from fedsim.metrics import continual
from fedsim.metrics.changes import between, over_repeats, over_sites, unpaired
from fedsim.metrics.comparison import holm, p_of_interval
from fedsim.metrics.intervals import (
    FEWEST_PATIENTS,
    Estimate,
    Scores,
    estimate_in,
    mean_of,
)
from fedsim.tasks import Task
from fedsim.tasks.scores import TaskScores
from server.reporting.results import Results
from server.reporting.scores import Test

ALONE = "local"
"""The method in which each hospital trains a model of its own."""
WORST, FORGETTING = "worst_site_balanced", "forgetting_balanced"
SCREENING = ("patient_sensitivity", "patient_specificity", "patient_auroc")
_OPPOSITE = {"better": "worse", "worse": "better"}


class Standing:
    """Each site's tests in the folds of one seed. The sites need not come from the same runs."""

    def __init__(self, task: Task, tests: Mapping[str, Sequence[Test]]) -> None:
        self._task = task
        given = {name: [test for test in own if test.results] for name, own in tests.items()}
        self._tests = {name: own for name, own in given.items() if own}

    @cached_property
    def sites(self) -> dict[str, TaskScores]:
        """Those that were tested."""
        return {name: _together(own).scorer for name, own in self._tests.items()}

    def scores(self) -> Scores:
        """Of the `sites`, and their plain `mean`."""
        each = self._estimates
        return {
            "mean": _flat(self._means(each), sum(own.patients for own in self.sites.values())),
            "sites": {
                name: _flat(each[name], scorer.patients)
                | {"too_few": scorer.too_few(), "estimated": self._tests[name][0].estimated}
                | {"classes": self._classes(name)}
                for name, scorer in self.sites.items()
            },
        }

    def gain(self, before: "Standing", among: Mapping[str, Collection[str]] = {}) -> Scores:
        """The change in the headline at the `sites` and in their `mean`, fold paired with fold.

        At a site that `among` names, only those of its classes count.
        """
        old, new, paired = before.sites, self.sites, self._pairs_with(before)
        pairs = {}
        for name in (name for name in new if name in old):
            was, now = old[name].counted(), new[name].counted()
            pairs[name] = was, now.only(among[name]) if name in among else now
        return {
            "mean": over_sites(pairs.values(), paired=paired),
            "sites": {name: over_sites([pair], paired=paired) for name, pair in pairs.items()},
        }

    def changes(self, before: "Standing") -> Scores:
        """As `gain`, for each score. Sites resample only the headline, so no other is paired."""
        names = [name for name in self.sites if name in before.sites]
        old, new = ({name: each._judged(name) for name in names} for each in (before, self))
        changes = {self._task.headline: self.gain(before)}
        for key in (key for key in self._means(new) if key in self._means(old)):
            if key in changes or key in self._task.within_sites[2:]:
                continue
            ends = {name: (old[name][key], new[name][key]) for name in names}
            both = [pair for pair in ends.values() if None not in (pair[0].value, pair[1].value)]
            mean = unpaired(*(mean_of([pair[end] for pair in both]) for end in (0, 1)))
            changes[key] = {"mean": mean, "sites": {n: unpaired(*e) for n, e in ends.items()}}
        return changes

    def class_changes(self, before: "Standing") -> Scores:
        """By site and class, in its sensitivity or its Dice."""
        return {
            name: scorer.class_changes(before.sites[name], paired=self._pairs_with(before))
            for name, scorer in self.sites.items()
            if name in before.sites
        }

    def _pairs_with(self, other: "Standing") -> bool:
        both = self.sites.keys() & other.sites.keys()
        return all(self.sites[n].by_class().pairs_with(other.sites[n].by_class()) for n in both)

    @cached_property
    def _estimates(self) -> dict[str, dict[str, Estimate]]:
        task, estimates = self._task, {}
        further = [key for key in task.compared if key in task.metrics]
        for name, scorer in self.sites.items():
            own = scorer.of_one_site()
            estimates[name] = {key: own[key] for key in task.within_sites}
            estimates[name] |= {key: estimate_in(scorer.overall(), key) for key in further}
            estimates[name] |= _screened(self._tests[name])
        return estimates

    def _judged(self, site: str) -> dict[str, Estimate]:
        scores = _flat(self._estimates[site], self.sites[site].patients)
        return {key: estimate_in(scores, key) for key in scores["intervals"]}

    def _means(self, sites: Mapping[str, Mapping[str, Estimate]]) -> dict[str, Estimate]:
        keys = next(iter(sites.values()), self._task.within_sites)
        return {key: mean_of([site[key] for site in sites.values()]) for key in keys}

    def _classes(self, site: str) -> Scores:
        rows, scorer = self._task.rows, self.sites[site]
        return {
            name: _flat({key: estimate_in(own, key) for key in rows.scores})
            for name, own in (scorer.overall() | scorer.details())[rows.key].items()
            if own[rows.columns[0].key]
        }


class OutOfFold(Standing):
    """The end of one run, or of the runs of one seed's folds."""

    def __init__(self, folds: Sequence[Results]) -> None:
        self._folds, self._plan, last = folds, folds[0].plan, folds[0].done
        tests = {name: [fold.test(last, [name]) for fold in folds] for name in self._plan.sites}
        super().__init__(folds[0].task, tests)

    def pooled(self) -> dict[str, Estimate]:
        """The final scores of all sites' cases together, by their keys in a run's summary."""
        task, scores = self._task, _together(self._ends).scorer.overall()
        known = (key for key in (*task.final, *task.compared) if key in scores["intervals"])
        return {task.summary_key(k): estimate_in(scores, k) for k in known} | _screened(self._ends)

    def pooled_change(self, before: "OutOfFold", score: str) -> Scores | None:
        """In one of `pooled`. None unless the sites resample that one."""
        old, new = (_together(each._ends).scorer for each in (before, self))
        paired = new.by_class().pairs_with(old.by_class())
        for key, shares in new.means().items():
            if self._task.summary_key(key) == score:
                return between(old.means()[key], shares, paired=paired)[1]
        return None

    @cached_property
    def _ends(self) -> list[Test]:
        return [fold.test(fold.done, sorted(self.sites)) for fold in self._folds]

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

    def _at(self, stage: int, site: str) -> TaskScores | None:
        parts = [part for fold in self._folds for part in fold.at(stage, [site]).values()]
        return self._task.scorer(parts) if parts else None

    def _value(self, stage: int, site: str) -> float | None:
        scorer = self._at(stage, site)
        return scorer.counted().value() if scorer else None


def _together(tests: Sequence[Test]) -> Test:
    return replace(
        tests[0],
        sites=[site for test in tests for site in test.sites],
        results=[counts for test in tests for counts in test.results],
    )


def _screened(tests: Sequence[Test]) -> dict[str, Estimate]:
    """Each fold has its own threshold. One that has none counts only in the AUROC."""
    if not (every := _together(tests).screening()):
        return {}
    chosen = [test for test in tests if test.threshold and test.threshold.bin is not None]
    flagged = (_together(chosen).screening() if chosen else None) or every
    return {
        key: estimate_in(scores, key.removeprefix("patient_"))
        for key, scores in zip(SCREENING, (flagged, flagged, every), strict=True)
    }


def mean_scores(seeds: Sequence[Scores]) -> Scores:
    """Of each seed's `scores`. `seeds` counts those that have a score, and `too_few` is of any."""

    def mean(parts: Sequence[Scores]) -> Scores:
        each = {
            key: [estimate_in(part, key) for part in parts if part[key] is not None]
            for key in parts[0]["intervals"]
        }
        means = {key: mean_of(given, len(given)) for key, given in each.items()}
        return _flat(means) | {"seeds": len(next(iter(each.values())))}

    def site(parts: Sequence[Scores]) -> Scores:
        counts = (item for part in parts for item in (part["too_few"] or {}).items())
        classes = _gathered([part["classes"] for part in parts])
        return mean(parts) | {
            "too_few": dict(sorted(dict(sorted(counts, reverse=True)).items())),
            "estimated": parts[0]["estimated"],
            "classes": {name: mean(classes[name]) for name in sorted(classes)},
        }

    return {
        "mean": mean([seed["mean"] for seed in seeds]),
        "sites": {name: site(own) for name, own in _gathered([s["sites"] for s in seeds]).items()},
    }


def mean_gain(seeds: Sequence[Scores]) -> Scores:
    """Of each seed's `gain`. A site's `corrected_p` is Holm's, over the sites."""
    sites = {name: mean_change(own) for name, own in _gathered([s["sites"] for s in seeds]).items()}
    for change, p in zip(sites.values(), holm([c["p"] for c in sites.values()]), strict=True):
        change["corrected_p"] = p
    return {"mean": mean_change([seed["mean"] for seed in seeds]), "sites": sites}


def mean_changes(seeds: Sequence[Scores], task: Task) -> Scores:
    """Of each seed's `changes`. A verdict is 'better' also where that means lower."""
    changes = {key: mean_gain(own) for key, own in _gathered(seeds).items()}
    for key in (
        key for key in changes if key in task.metrics and task.metrics[key].lower_is_better
    ):
        for change in (changes[key]["mean"], *changes[key]["sites"].values()):
            change["verdict"] = _OPPOSITE.get(change["verdict"], change["verdict"])
    return changes


def mean_class_changes(seeds: Sequence[Scores]) -> Scores:
    return {
        site: {name: mean_change(own) for name, own in sorted(_gathered(parts).items())}
        for site, parts in _gathered(seeds).items()
    }


def mean_change(seeds: Sequence[Scores]) -> Scores:
    """With the `p` that its interval implies."""
    change = over_repeats(seeds)
    interval = change["interval"]
    return change | {"p": interval and p_of_interval(change["difference"], interval)}


def _gathered(seeds: Sequence[Scores]) -> dict[str, list[Scores]]:
    """What the seeds have under each name."""
    gathered: dict[str, list[Scores]] = {}
    for seed in seeds:
        for name, scores in seed.items():
            gathered.setdefault(name, []).append(scores)
    return gathered


def _flat(estimates: Mapping[str, Estimate], patients: int = FEWEST_PATIENTS) -> Scores:
    enough = patients >= FEWEST_PATIENTS
    return {key: each.value for key, each in estimates.items()} | {
        "intervals": {key: each.interval if enough else None for key, each in estimates.items()},
    }
