"""What a check finds."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import date
from typing import Any, NamedTuple

from sites.case import Case
from sites.federation import SiteSpec
from sites.masks import Legend, MaskValues


class Problem(NamedTuple):
    kind: str
    """A long list is cut short kind by kind, so that no kind hides another."""
    text: str
    stops: bool = False
    """Whether a run would stop for it. Otherwise it is a warning."""


@dataclass
class SiteFindings:
    spec: SiteSpec
    cases: list[Case]
    """All that are listed, readable or not."""
    left_out: Counter[str]
    notes: list[str]
    earliest_at_most: date | None
    problems: list[Problem] = field(default_factory=list)
    formats: Counter[str] = field(default_factory=Counter)
    scanners: Counter[str] = field(default_factory=Counter)
    is_volume: bool | None = None
    """None if no image could be read, or if there are both kinds."""
    pixels: dict[str, bytes] = field(default_factory=dict)
    """A hash of the decoded pixels of each readable case, by file."""
    masks: dict[str, MaskValues] = field(default_factory=dict)
    """In segmentation, by each readable case's file."""
    legend: Legend | None = None
    needs: list[str] = field(default_factory=list)
    """Flags without which a run would be refused."""

    def classes_of(self, case: Case) -> list[str]:
        """Its label, or in segmentation its structures."""
        if not self.masks:
            return [case.label] if case.label else []
        mask = self.masks.get(case.file)
        return self.legend.structures(mask) if self.legend and mask else []

    @property
    def classes(self) -> dict[str, int]:
        counts = Counter(name for case in self.cases for name in self.classes_of(case))
        return dict(sorted(counts.items()))

    @property
    def patients(self) -> int:
        return len({case.patient for case in self.cases})

    @property
    def joined(self) -> date | None:
        days = (case.acquired for case in self.cases if case.acquired)
        return self.spec.joined or min(days, default=None)

    def warn(self, kind: str, *texts: str) -> None:
        self.problems += [Problem(kind, text) for text in texts]

    def stop(self, kind: str, *texts: str) -> None:
        self.problems += [Problem(kind, text, stops=True) for text in texts]

    def as_json(self) -> dict[str, Any]:
        return {
            "cases": len(self.cases),
            "patients": self.patients,
            "classes": self.classes,
            "formats": dict(sorted(self.formats.items())),
            "scanners": dict(sorted(self.scanners.items())),
            "is_volume": self.is_volume,
            "date": self.joined.isoformat() if self.joined else None,
            "left_out": dict(+self.left_out),
            "notes": self.notes,
            **_problems_as_json(self.problems),
        }


@dataclass
class Findings:
    sites: list[SiteFindings] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    """Those of no one site."""

    @property
    def all_problems(self) -> list[Problem]:
        return [*self.problems, *(problem for site in self.sites for problem in site.problems)]

    def as_json(self) -> dict[str, Any]:
        return {
            "can_run": not any(problem.stops for problem in self.all_problems),
            "sites": {site.spec.name: site.as_json() for site in self.sites},
            **_problems_as_json(self.problems),
        }


def _problems_as_json(problems: list[Problem]) -> dict[str, Any]:
    return {
        "problems": [problem.text for problem in sorted(problems, key=lambda p: not p.stops)],
        "errors": sum(problem.stops for problem in problems),
    }
