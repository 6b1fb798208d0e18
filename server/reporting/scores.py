"""Scores of the test counts that one site sent, or several together. Nothing here imports torch."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fedsim.metrics.changes import unpaired
from fedsim.metrics.intervals import Scores, estimate_in, unit_of
from fedsim.metrics.screening import Threshold
from fedsim.metrics.subgroups import in_order
from fedsim.protocol import Description
from fedsim.settings.sections import PrivacySettings
from fedsim.tasks import Task
from fedsim.tasks.scores import TaskScores
from server.reporting.wording import answered

Result = Any
"""A site's test counts, of the type that the task names as `tested`."""

SCREENED = {"sensitivity": ("missed", "positive"), "specificity": ("false_alarms", "negative")}
_OF_NONE = ("No test case", "None of the test", "There is no", "The model never", "The model gave")
_TOO_FEW = "Too few patients for an estimate."


def split_by_image(settings: Mapping[str, Any], sites: Sequence[Description]) -> bool:
    """Whether one patient's images may lie on both sides, at any of these sites."""
    asked = settings.get("split", {}).get("by") == "image"
    return asked or any(site.without_patient_id for site in sites)


def _soften(scores: Scores) -> None:
    """Reword, at any depth, each reason for a missing score that says that there is no case."""
    for key, inner in scores.items():
        if isinstance(inner, dict) and key == "undefined" and "intervals" in scores:
            inner |= {name: _TOO_FEW for name, why in inner.items() if why.startswith(_OF_NONE)}
        elif isinstance(inner, dict):
            _soften(inner)


def _missed_interval(screening: Scores) -> list[float] | None:
    """The sensitivity's, as the misses to expect among as many positive patients."""
    bounds = screening["intervals"]["sensitivity"]
    return bounds and [screening["positive"] * (1 - bound) for bound in reversed(bounds)]


@dataclass(frozen=True)
class Test:
    """One stage's model at some sites."""

    task: Task
    settings: Mapping[str, Any]
    sites: Sequence[Description]
    results: Sequence[Result]
    threshold: Threshold | None
    leanings: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """By site: the mix of classes that the model takes for granted there, where it is known."""

    @cached_property
    def scorer(self) -> TaskScores:
        return self._scorer(self.sites, self.results)

    @property
    def estimated(self) -> bool:
        """Whether its counts are rough numbers of patients."""
        return any(result.noise for result in self.results)

    def scores(self) -> Scores:
        scores = self._overall(self.sites, self.scorer) | self._of_the_model()
        scores |= self.scorer.at_a_stage(self.threshold)
        if found := scores.get("screening"):
            found["missed_interval"] = _missed_interval(found)
        return self._worded(scores)

    def screening(self) -> Scores | None:
        return self.threshold and self.scorer.screening(self.threshold)

    def details(self) -> Scores:
        routing = sum((Counter(result.routed) for result in self.results), Counter[str]())
        positive = self.settings["positive"]
        return self._worded(self.scorer.details(self.threshold)) | {
            "by_patient": self.scorer.by_patient(),
            "risks": self.scorer.risks(self.sites, self.leanings, positive, self.threshold),
            "subgroups": {name: self._subgroups(name) for name in self.settings["subgroups"]},
            "routing": dict(sorted(routing.items())),
        }

    def pairs_with(self, other: "Test") -> bool:
        """Whether both drew the same patients among the same test cases."""
        same = [site.data for site in self.sites] == [site.data for site in other.sites]
        return same and self.scorer.by_class().pairs_with(other.scorer.by_class())

    def changes(self, before: "Test") -> Scores:
        changes = self.scorer.changes(before.scorer, paired=self.pairs_with(before))
        old, new = before.screening(), self.screening()
        alike = {*before.settings["positive"]} == {*self.settings["positive"]}
        if old and new and alike and None not in (old["threshold"], new["threshold"]):
            for score, (errors, among) in SCREENED.items():
                change = unpaired(estimate_in(old, score), estimate_in(new, score))
                missed = {"before": old[errors], "after": new[errors], "of": new[among]}
                changes[f"patient_{score}"] = change | {
                    "missed": missed | {"of_before": old[among]}
                }
        return self._countable(changes, before)

    def class_changes(self, before: "Test") -> Scores:
        changes = self.scorer.class_changes(before.scorer, paired=self.pairs_with(before))
        return self._countable(changes, before)

    def _countable(self, changes: Scores, before: "Test") -> Scores:
        """Two estimates are of different totals, so only their shares can be held together."""
        for change in changes.values() if self.estimated or before.estimated else ():
            change.pop("missed", None)
        return changes

    def _worded(self, scores: Scores) -> Scores:
        if self.estimated:
            _soften(scores)
        return scores

    def _scorer(self, sites: Sequence[Description], parts: Sequence[Any]) -> TaskScores:
        """A site tells how many of all its cases lack an id, not which of them are test cases."""
        unnamed = sum(site.without_patient_id for site in sites)
        if unnamed and PrivacySettings.model_validate(self.settings.get("privacy", {})).guarded:
            unit = "patients or images"  # It tells only that many do.
        else:
            share = unnamed and unnamed / sum(sum(site.splits.values()) for site in sites)
            cases, units = sum(p.cases for p in parts), sum(p.patients for p in parts)
            unit = unit_of(cases, share * cases, units)
        return self.task.scorer(parts, unit.replace("image", answered({"settings": self.settings})))

    def _overall(self, sites: Sequence[Description], own: TaskScores) -> Scores:
        by_image = split_by_image(self.settings, sites)
        return own.overall() | {"split_by_image": by_image, "estimated": self.estimated}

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
        missing["pending"] = self.estimated and all(column not in r.subgroups for r in self.results)
        if missing["pending"]:
            return {"groups": {}, **missing}
        for site, result in zip(self.sites, self.results, strict=True):
            own = result.subgroups.get(column, {})
            for value, counts in own.items():
                given[value].append((site, counts))
            rest = result.cases - sum(counts.cases for counts in own.values())
            if rest and not (own and self.estimated):  # Between estimates, it may be all error.
                reason = "too_few" if column in site.subgroups else "not_recorded"
                missing["partly" if own else reason].append(site.site)
                missing["withheld"] += rest
        groups = {}
        for value in in_order(given):
            sites, parts = zip(*given[value], strict=True)
            group = self._scorer(sites, parts)
            groups[value] = self._worded(
                self._overall(sites, group) | group.details(self.threshold)
            )
            groups[value]["sites"] = [site.site for site in sites]
        return {"groups": groups, **missing}
