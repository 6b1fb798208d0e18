"""What a check finds."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from fedsim.errors import InputError
from sites.catalogue.case import Case
from sites.catalogue.federation import SiteSpec
from sites.gate import Examination, Problem


@dataclass
class SiteFindings:
    examined: Examination
    problems: list[Problem]
    left_out: dict[str, int]
    notes: list[str] = field(default_factory=list)

    @property
    def spec(self) -> SiteSpec:
        return self.examined.spec

    @property
    def cases(self) -> list[Case]:
        """All that are listed, readable or not."""
        return self.examined.listing.cases

    @property
    def classes(self) -> dict[str, int]:
        """In segmentation, the structures."""
        names = [case.label for case in self.cases if case.label]
        if masks := self.examined.masks:
            names = [name for structures in masks.structures.values() for name in structures]
        return dict(sorted(Counter(names).items()))

    @property
    def patients(self) -> int:
        """Those with an id."""
        return len({case.patient for case in self.cases if case.patient_id})

    @property
    def without_patient_id(self) -> int:
        return sum(not case.patient_id for case in self.cases)

    @property
    def formats(self) -> Counter[str]:
        return Counter(look.format for look in self.examined.looks.values())

    @property
    def scanners(self) -> Counter[str]:
        return Counter(look.scanner for look in self.examined.looks.values() if look.scanner)

    @property
    def is_volume(self) -> bool | None:
        """None if no image could be read, or if there are both kinds."""
        kinds = {look.is_volume for look in self.examined.looks.values()}
        return kinds.pop() if len(kinds) == 1 else None

    @property
    def joined(self) -> date | None:
        days = (case.acquired for case in self.cases if case.acquired)
        return self.spec.joined or min(days, default=None)

    def warn(self, kind: str, *texts: str) -> None:
        self.problems += [Problem(kind, text) for text in texts]

    def as_json(self) -> dict[str, Any]:
        return {
            "cases": len(self.cases),
            "patients": self.patients + self.without_patient_id,
            "without_patient_id": self.without_patient_id,
            "classes": self.classes,
            "formats": dict(sorted(self.formats.items())),
            "scanners": dict(sorted(self.scanners.items())),
            "is_volume": self.is_volume,
            "date": self.joined.isoformat() if self.joined else None,
            "left_out": self.left_out,
            "notes": self.notes,
            **_problems_as_json(self.problems),
        }


@dataclass
class Findings:
    sites: list[SiteFindings] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    """Those of no one site."""
    needs: list[str] = field(default_factory=list)
    """Flags without which a run would be refused."""

    @property
    def all_problems(self) -> list[Problem]:
        return [*self.problems, *(problem for site in self.sites for problem in site.problems)]

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.all_problems if problem.stops]

    def raise_errors(self) -> None:
        if errors := self.errors:
            more = f" (The first of {len(errors)} errors.)" if errors[1:] else ""
            raise InputError(errors[0].text + more)

    def as_json(self) -> dict[str, Any]:
        return {
            "can_run": not self.errors,
            "needs": self.needs,
            "sites": {site.spec.name: site.as_json() for site in self.sites},
            **_problems_as_json(self.problems),
        }


def _problems_as_json(problems: list[Problem]) -> dict[str, Any]:
    return {
        "problems": [problem.text for problem in sorted(problems, key=lambda p: not p.stops)],
        "errors": sum(problem.stops for problem in problems),
    }
