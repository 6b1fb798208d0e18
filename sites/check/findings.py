"""What a check finds."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fedsim.errors import InputError, first_few
from sites.catalogue.studies.joining import each_once
from sites.check.shortcut import Shortcut
from sites.gate import Admission, Problem

if TYPE_CHECKING:
    from sites.check.page.measuring import Measuring


class SiteFindings:
    def __init__(self, admission: Admission, name: str) -> None:
        examined, holdings = admission.sites[name], admission.holdings.get(name)
        self.spec, self.listing, self.looks = examined.spec, examined.listing, examined.looks
        self.problems, self.manifest = admission.problems[name], admission.manifests.get(name)
        self.left_out = holdings.left_out if holdings else dict(+self.listing.left_out)
        noted = (f"{first_few(files, 2)}: {note}" for note, files in examined.noted.items())
        self.notes = [*self.listing.notes, *noted]

        self.cases = self.listing.cases
        """All images that are listed, readable or not."""
        self.count = len(cases := each_once(self.cases))
        """Of the cases that they make."""
        several = self.listing.task.has_findings
        names = [name for case in cases for name in case.classes(findings=several) if name]
        if masks := examined.masks:
            names = [name for structures in masks.structures.values() for name in structures]
        self.classes = dict(sorted(Counter(names).items()))
        self.patients = {case.patient: case.patient_id for case in cases if case.patient_id}
        """Those with an id, and how it is spelt."""
        self.without_patient_id = sum(not case.patient_id for case in cases)
        days = (case.acquired for case in self.cases if case.acquired)
        self.joined = self.spec.joined or min(days, default=None)

        self.formats = Counter(look.format for look in self.looks.values())
        self.scanners = Counter(look.scanner for look in self.looks.values() if look.scanner)
        kinds = {look.is_volume for look in self.looks.values()}
        self.is_volume = kinds.pop() if len(kinds) == 1 else None
        """None if no image could be read, or if there are both kinds."""

    def warn(self, kind: str, text: str) -> None:
        self.problems.append(Problem(kind, text))

    def as_json(self) -> dict[str, Any]:
        return {
            "cases": self.count,
            "patients": len(self.patients) + self.without_patient_id,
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
    privacy: dict[str, Any] | None = None
    """What a run would spend, with `cautions` on noise. None if the settings are wrong."""
    name: str = ""
    shortcuts: list[Shortcut] = field(default_factory=list)
    measured: "Measuring | None" = None
    """What the page shows of the images, if it was asked for."""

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
            "privacy": self.privacy,
            "site_auroc": {each.label: each.auroc for each in self.shortcuts},
            "sites": {site.spec.name: site.as_json() for site in self.sites},
            **_problems_as_json(self.problems),
        }


def _problems_as_json(problems: list[Problem]) -> dict[str, Any]:
    return {
        "problems": [problem.text for problem in sorted(problems, key=lambda p: not p.stops)],
        "errors": sum(problem.stops for problem in problems),
    }
