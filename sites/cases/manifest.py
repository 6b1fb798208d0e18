"""A site's cases as a run first found them: checked, split and fingerprinted."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from datetime import date
from typing import Literal, Self

from pydantic import BaseModel

from fedsim import protocol
from fedsim.fingerprints import derive_seed, fingerprint
from fedsim.settings.sections import Settings
from sites.cases.masks.legend import Legend
from sites.catalogue.case import SPLITS, Case, Split
from sites.catalogue.federation import SiteSpec
from sites.catalogue.values.labels import tidy_label


class Masks(BaseModel):
    """By each case's file: its mask's fingerprint, and the structures that it has."""

    legend: Legend
    digests: dict[str, str]
    structures: dict[str, list[str]]


class Manifest(BaseModel):
    cases: list[Case]
    digests: dict[str, str]
    """The fingerprint of each file's content."""
    masks: Masks | None = None
    """In segmentation."""
    is_volume: bool = False
    left_out: dict[str, int] = {}
    """How many were "unlabelled", "unmatched", "unreadable", "copies" or "removed", if any."""
    earliest_at_most: date | None = None
    """Where day and month cannot be told apart: the latest that `earliest` can truly be."""
    modalities: dict[str, int] = {}
    scalings: dict[str, int] = {}
    unmet_window: tuple[float, float] | None = None
    series: str | None = None
    loops: int = 0
    given_splits: list[Split] = []
    version: int = 1
    """Of the rule that gave the splits."""
    floor_counts: Literal["cases", "patients"] = "cases"
    """A run keeps the rule that it began with. The site remembers it, so no server can choose."""
    trimmed_from: str | None = None
    """The fingerprint that it had in a parent run, before cases were removed."""

    def fingerprint(self) -> str:
        """Changes with any image, label or split, and tells nothing of file names or patients."""
        cases = [(self.digests[c.file], c.label, c.split) for c in self.cases]
        if self.masks is None:
            return fingerprint(cases)
        masks = [self.masks.digests[case.file] for case in self.cases]
        return fingerprint(cases, masks, self.masks.legend.names)

    def content(self) -> str:
        """The same for every split of the same images, labels and masks."""
        masks = self.masks.digests if self.masks else {}
        cases = [(self.digests[c.file], c.label, masks.get(c.file)) for c in self.cases]
        return fingerprint(cases if self.version == 1 else sorted(cases))

    def classes_of(self, case: Case) -> list[str]:
        return self.masks.structures[case.file] if self.masks else [case.label]

    def seed_of_draws(self, cases: list[Case]) -> int:
        """Alike in every stage and run on these images, and unknown to whoever lacks them."""
        return derive_seed(0, "draws", [self.digests[case.file] for case in cases])

    def counts(self, split: Split) -> dict[str, int]:
        counts = Counter(name for case in self.select(split) for name in self.classes_of(case))
        return dict(sorted(counts.items()))

    def taught(self, floor: int) -> list[str]:
        if self.floor_counts == "cases":
            return protocol.taught(self.counts("train"), floor)
        held = {(name, c.patient) for c in self.select("train") for name in self.classes_of(c)}
        return protocol.taught(Counter(name for name, _ in held), floor)

    def select(self, split: Split, among: list[str] | None = None) -> list[Case]:
        """A split's cases; in classification, if `among` is given, only those of these classes."""
        return [
            case
            for case in self.cases
            if case.split == split and (self.masks or among is None or case.label in among)
        ]

    def earliest(self) -> date | None:
        return min((case.acquired for case in self.cases if case.acquired), default=None)

    def spelt_like(self, classes: Iterable[str]) -> Self:
        """A class keeps the spelling of the fedsim that first learnt it."""
        spelt = {tidy_label(name): name for name in classes}
        cases = [replace(case, label=spelt.get(case.label, case.label)) for case in self.cases]
        return self.model_copy(update={"cases": cases})

    def holdings(self, spec: SiteSpec, settings: Settings) -> protocol.Holdings:
        """What the site tells the server of these cases."""
        floor, train = max(settings.min_class_size, spec.min_class_size), self.counts("train")
        taught = self.taught(floor)
        ids = [case.patient if case.patient_id else "" for case in self.cases]
        numbers: dict[str, int] = {}
        grouping = [(numbers.setdefault(c.patient, len(numbers)), c.subgroups) for c in self.cases]
        return protocol.Holdings(
            site=spec.name,
            group=spec.group,
            joined=spec.joined or _month(self.earliest()),
            joined_at_most=None if spec.joined else _month(self.earliest_at_most),
            synthetic=spec.synthetic,
            is_volume=self.is_volume,
            left_out=self.left_out,
            patients=len({*ids} - {""}) + ids.count(""),
            without_patient_id=ids.count(""),
            min_class_size=floor,
            teaches=taught if self.floor_counts == "patients" else None,
            training_cases=len(self.select("train", taught)),
            splits={split: len(self.select(split)) for split in SPLITS},
            given_splits=self.given_splits,
            train=train,
            validation=self.counts("validation"),
            test=self.counts("test"),
            subgroups=sorted({name for case in self.cases for name, _ in case.subgroups}),
            modalities=self.modalities,
            windowed=self.scalings.get("window", 0),
            unscaled=self.scalings.get("unknown", 0),
            stretched=sum(self.scalings.get(rule, 0) for rule in ("unknown", "percentiles")),
            loops=self.loops,
            unmet_window=self.unmet_window,
            series=self.series or spec.series or None,
            content=self.content(),
            data=self.fingerprint(),
            grouping=fingerprint(grouping),
        )


def _month(day: date | None) -> date | None:
    """The day itself is that of one patient's visit."""
    return day and day.replace(day=1)
