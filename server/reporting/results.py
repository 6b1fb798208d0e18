"""A run's stored test counts, and the scores that are read from them."""

from collections import defaultdict
from collections.abc import Callable
from itertools import takewhile

from fedsim.metrics import continual
from fedsim.metrics.comparison import spread
from fedsim.metrics.intervals import Scores
from fedsim.metrics.screening import Threshold, choose_threshold
from fedsim.tasks import DEFAULT_TASK, TASKS
from server.planning.plan import Plan
from server.reporting import scores
from server.store.tables import Run

_PATIENTS = "class_patients"
_OF_THE_MODEL = ("router_accuracy", "group_router_accuracy", "clip_cosine")
_OF_THE_SEQUENCE = ("forgetting", "backward_transfer", "before_joining", "forward_transfer")


class Results:
    def __init__(self, run: Run) -> None:
        self.plan, self._settings = Plan.of(run), run.settings
        self.task = TASKS[run.settings.get("task", DEFAULT_TASK.name)]
        self._results: dict[int, dict[str, scores.Result]] = defaultdict(dict)
        # A run that an upgrade interrupted has these only from then on. They hold for all stages.
        told = {row.site: {_PATIENTS: n} for row in run.metrics if (n := row.counts.get(_PATIENTS))}
        for row in run.metrics:
            counts = row.counts if row.counts.get("noise") else row.counts | told.get(row.site, {})
            self._results[row.stage][row.site] = self.task.tested.model_validate(counts)
        self._calibrations = {stage.number: stage.calibration for stage in run.stages}
        self.done = len([*takewhile(self._is_evaluated, self.plan.stages)])
        """How many stages are evaluated."""
        self._thresholds = {
            stage: self._threshold(stage) for stage in self.plan.stages[: self.done]
        }

    def _is_evaluated(self, stage: int) -> bool:
        """A run that comes from another tests some sites again, at stages that others have done."""
        given, due = self._results.get(stage, {}), self.plan.present(self.plan.testers(stage))
        return stage in self._calibrations and given.keys() >= {*due}

    @property
    def complete(self) -> bool:
        return 0 < self.done == len(self.plan.stages)

    @property
    def estimated(self) -> bool:
        return not self._settings.get("privacy", {}).get("exact_counts", True)

    def at(self, stage: int, sites: list[str]) -> dict[str, scores.Result]:
        """Without the sites that stayed away. One site that was asked never stands for several."""
        given = self._results.get(stage, {}) if self.plan.scores_all(stage) or not sites[1:] else {}
        return {name: given[name] for name in sites if name in given}

    def test(self, stage: int, sites: list[str]) -> scores.Test:
        given = self.at(stage, sites)
        described = [self.plan.sites[name] for name in given]
        threshold, results = self._thresholds.get(stage), list(given.values())
        totals = self._calibrations.get(stage, {}).get("totals")
        if totals and given and given.keys() == self._results[stage].keys():
            # They are known only for all sites together, so any one of them may carry them.
            results[0] = self.task.tested.model_validate(results[0].model_dump() | totals)
        classes = self.plan.scope(stage).classes if given else []
        mixes = self._calibrations.get(stage, {}).get("leanings", {})
        leanings = {s: dict(zip(classes, mixes[s], strict=True)) for s in given if s in mixes}
        return scores.Test(self.task, self._settings, described, results, threshold, leanings)

    def scores(self, stage: int, sites: list[str]) -> Scores:
        return self.test(stage, sites).scores()

    def details(self) -> Scores | None:
        if not (stage := self.done):
            return None
        return {
            "stage": stage,
            "pooled": self.test(stage, self.plan.joined(stage)).details(),
            "sites": {s: self.test(stage, [s]).details() | self._past(s) for s in self.plan.sites},
        }

    def negative(self) -> list[str]:
        """The classes that count as negative in the latest stage."""
        if not (positive := self._settings.get("positive")):
            return []
        classes = {label for site in self.plan.sites.values() for label in site.classes}
        if "negative" in self._settings:  # The sites of a record without it counted every class.
            classes &= {*self.plan.scope(self.done).classes, *self._settings["negative"]}
        return sorted(classes - {*positive})

    def summary(self) -> Scores:
        task, plan, main = self.task, self.plan, self.task.main
        final = {f"final_{key}": key for key in task.final}
        repeated = final | {key: key for key in (*task.site_means, *task.repeated, *_OF_THE_MODEL)}
        if not self.complete:
            rest = (*_OF_THE_SEQUENCE, "site_mean", "worst_site", "intervals")
            return dict.fromkeys([f"average_{main}", *repeated, *rest])
        last = self.scores(self.done, list(plan.sites))
        pooled = [self._main(stage, plan.joined(stage)) for stage in plan.stages]
        ends = {s: end for s in plan.sites if (end := self._main(self.done, [s])) is not None}
        worst = min(ends, key=ends.__getitem__, default=None)
        return {
            f"average_{main}": continual.average_accuracy(pooled),
            **{name: last[key] for name, key in repeated.items()},
            **self._sequence(),
            "site_mean": spread(ends.values()).mean,
            "worst_site": worst and {"site": worst, "score": ends[worst]},
            "intervals": {
                task.summary_key(key): last["intervals"].get(key)
                for key in (*task.final, *task.site_means)
            },
        }

    def _main(self, stage: int, sites: list[str]) -> float | None:
        return self.test(stage, sites).scorer.means()[self.task.main].value()

    def _sequence(self) -> Scores:
        """A column for each stage follows the site that joined in it. A return's stays empty."""
        plan = self.plan
        columns = [plan.newcomers(stage) for stage in plan.stages]
        matrix = [[self._main(stage, sites) for sites in columns] for stage in plan.stages]
        cases = [sum(plan.sites[name].splits["test"] for name in sites) for sites in columns]
        guesses = [
            self.task.chance(plan.sites[sites[0]], plan.scope(done).classes) if sites else 0.0
            for done, sites in enumerate(columns)
        ]
        return {
            "forgetting": continual.forgetting(matrix, cases),
            "backward_transfer": continual.backward_transfer(matrix, cases),
            "before_joining": continual.forward_transfer(matrix, [0.0] * len(cases), cases),
            "forward_transfer": continual.forward_transfer(matrix, guesses, cases),
        }

    def _threshold(self, stage: int) -> Threshold | None:
        if not (self._settings["positive"] and self.plan.scores_all(stage)):
            return None
        given = self.at(stage, self.plan.joined(stage)).values()
        summed = dict(self._calibrations[stage].get("positives", []))
        positives = [summed, *(result.validation_positives for result in given)]
        threshold = choose_threshold(positives, self._settings["target_sensitivity"])
        return threshold._replace(too_noisy="too_noisy" in self._calibrations[stage])

    def _past(self, site: str) -> Scores:
        """What changed at a site in its first turn, and since: so a bad later turn shows too."""
        turn = self.plan.first_turn[site]
        tests = {stage: self.test(stage, [site]) for stage in range(turn - 1, self.done + 1)}
        tests = {stage: test for stage, test in tests.items() if test.results}
        periods = {"on_joining": (turn - 1, turn), "since_joining": (turn, self.done)}

        def over(changes: Callable[[scores.Test, scores.Test], Scores]) -> Scores:
            return {
                name: changes(tests[end], tests[start])
                if start < end and {start, end} <= tests.keys()
                else None
                for name, (start, end) in periods.items()
            }

        states = {
            "waiting": turn > self.done,
            "no_cases": not (self.estimated or self.plan.sites[site].splits["test"]),
            "untested": not {turn, self.done} <= tests.keys(),
            "latest": turn == self.done,
            "compared": True,
        }
        state = next(name for name, holds in states.items() if holds)
        since = {stage: test.scorer.values() for stage, test in tests.items() if stage >= turn}
        return {
            "changes": over(scores.Test.changes),
            "class_changes": over(scores.Test.class_changes),
            "history": {"turn": turn, "state": state, "best": _best(since, self.done)},
        }


def _best(by_stage: dict[int, dict[str, float | None]], latest: int) -> Scores:
    """For each score, the first stage that had its highest value, and how far it is below that."""
    best = {}
    for name, now in by_stage.get(latest, {}).items():
        if now is not None:
            values = {stage: scores[name] or 0.0 for stage, scores in by_stage.items()}
            stage = max(values, key=values.__getitem__)
            best[name] = {"stage": stage, "score": values[stage], "below": values[stage] - now}
    return best
