"""Scores of the test counts that one site sent, or several together. Nothing here imports torch."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fedsim.metrics.changes import between, unpaired
from fedsim.metrics.intervals import Scores, estimate_in, unit_of
from fedsim.metrics.screening import Threshold
from fedsim.protocol import Description, Evaluation, MaskEvaluation
from fedsim.tasks.classification.scores import ClassScores
from fedsim.tasks.scores import TaskScores
from fedsim.tasks.segmentation.scores import MaskScores

Result = Evaluation | MaskEvaluation

MAIN_SCORE = {"classification": "accuracy", "segmentation": "dice"}

_SCREENED = {"sensitivity": ("missed", "positive"), "specificity": ("false_alarms", "negative")}


def parse_counts(task: str, counts: Mapping[str, Any]) -> Result:
    return (MaskEvaluation if task == "segmentation" else Evaluation).model_validate(counts)


def scorer(task: str, parts: Sequence[Any], unit: str = "patients") -> TaskScores:
    return (MaskScores if task == "segmentation" else ClassScores)(parts, unit)


def headline(task: str, results: Sequence[Result]) -> str:
    scores = scorer(task, results).values()
    if scores[MAIN_SCORE[task]] is None:
        return "done, no test case yet"
    if task == "segmentation":
        return "Dice {dice:.1%} on the sites so far".format_map(scores)
    text = "accuracy {accuracy:.1%}, balanced {balanced_accuracy:.1%}, on the sites so far"
    return text.format_map(scores)


def split_by_image(settings: Mapping[str, Any], sites: Sequence[Description]) -> bool:
    """Whether one patient's images may lie on both sides, at any of these sites."""
    asked = settings.get("split", {}).get("by") == "image"
    return asked or any(site.without_patient_id for site in sites)


@dataclass(frozen=True)
class Test:
    """One stage's model at some sites."""

    task: str
    settings: Mapping[str, Any]
    sites: Sequence[Description]
    results: Sequence[Result]
    threshold: Threshold | None

    @cached_property
    def scorer(self) -> TaskScores:
        return self._scorer(self.sites, self.results)

    def scores(self) -> Scores:
        scores = self._overall(self.sites, self.scorer) | self._of_the_model()
        if self.task == "classification":
            screening = self.screening()
            scores["screening"] = screening and {k: v for k, v in screening.items() if k != "roc"}
        return scores

    def screening(self) -> Scores | None:
        if self.threshold and isinstance(self.scorer, ClassScores):
            return self.scorer.screening(self.threshold)
        return None

    def details(self) -> Scores:
        routing = sum((Counter(result.routed) for result in self.results), Counter[str]())
        return self.scorer.details(self.threshold) | {
            "subgroups": {name: self._subgroups(name) for name in self.settings["subgroups"]},
            "routing": dict(sorted(routing.items())),
        }

    def pairs_with(self, other: "Test") -> bool:
        """Whether both drew the same patients among the same test cases."""
        same = [site.data for site in self.sites] == [site.data for site in other.sites]
        return same and self.scorer.by_class().pairs_with(other.scorer.by_class())

    def changes(self, before: "Test") -> Scores:
        paired, earlier = self.pairs_with(before), before.scorer.means()
        changes = {
            name: between(earlier[name], now, paired=paired)[1]
            for name, now in self.scorer.means().items()
        }
        old, new = before.screening(), self.screening()
        alike = {*before.settings["positive"]} == {*self.settings["positive"]}
        if old and new and alike and None not in (old["threshold"], new["threshold"]):
            for score, (errors, among) in _SCREENED.items():
                change = unpaired(estimate_in(old, score), estimate_in(new, score))
                missed = {"before": old[errors], "after": new[errors], "of": new[among]}
                changes[f"patient_{score}"] = change | {
                    "missed": missed | {"of_before": old[among]}
                }
        return changes

    def class_changes(self, before: "Test") -> Scores:
        """Of each class's sensitivity, or each structure's Dice, on the same test cases."""
        shares = self.scorer.by_class()
        changes, _ = between(before.scorer.by_class(), shares, paired=self.pairs_with(before))
        if self.task == "classification":
            for change, cases in zip(changes.values(), shares.totals.tolist(), strict=True):
                missed = {end: round(cases * (1 - change[end])) for end in ("before", "after")}
                change["missed"] = missed | {"of": round(cases)}
        return changes

    def _scorer(self, sites: Sequence[Description], parts: Sequence[Any]) -> TaskScores:
        """A site tells how many of all its cases lack an id, not which of them are test cases."""
        unnamed = sum(site.without_patient_id for site in sites)
        share = unnamed and unnamed / sum(sum(site.splits.values()) for site in sites)
        cases, units = sum(p.cases for p in parts), sum(p.patients for p in parts)
        return scorer(self.task, parts, unit_of(cases, share * cases, units))

    def _overall(self, sites: Sequence[Description], own: TaskScores) -> Scores:
        return own.overall() | {"split_by_image": split_by_image(self.settings, sites)}

    def _of_the_model(self) -> Scores:
        """What every task has, each as a share of the test cases of the sites that gave it."""
        results = self.results

        def share(counts: Sequence[float | None]) -> float | None:
            given = [(c, r.cases) for c, r in zip(counts, results, strict=True) if c is not None]
            cases = sum(cases for _, cases in given)
            return sum(count for count, _ in given) / cases if cases else None

        both = list(zip(self.sites, results, strict=True))
        at_home = [r.routed.get(site.site, 0) if r.routed else None for site, r in both]
        in_group = [
            r.routed_groups.get(site.group, 0) if site.group and r.routed_groups else None
            for site, r in both
        ]
        return {
            "router_accuracy": share(at_home),
            "group_router_accuracy": share(in_group),
            "unfamiliar": share([result.unfamiliar for result in results]),
            "clip_cosine": share([result.clip_cosine for result in results]),
        }

    def _subgroups(self, column: str) -> Scores:
        given = defaultdict(list)
        missing: Scores = {"withheld": 0, "not_recorded": [], "too_few": [], "partly": []}
        for site, result in zip(self.sites, self.results, strict=True):
            own = result.subgroups.get(column, {})
            for value, counts in own.items():
                given[value].append((site, counts))
            if rest := result.cases - sum(counts.cases for counts in own.values()):
                reason = "too_few" if column in site.subgroups else "not_recorded"
                missing["partly" if own else reason].append(site.site)
                missing["withheld"] += rest
        groups = {}
        for value in sorted(given):
            sites, parts = zip(*given[value], strict=True)
            group = self._scorer(sites, parts)
            groups[value] = self._overall(sites, group) | group.details(self.threshold)
            groups[value]["sites"] = [site.site for site in sites]
        return {"groups": groups, **missing}
