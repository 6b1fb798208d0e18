"""A site's cases as a run first found them: checked, split and fingerprinted."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any, Literal, Self

from pydantic import BaseModel

from fedsim import protocol
from fedsim.fingerprints import derive_seed, fingerprint
from fedsim.settings.sections import Settings
from sites.cases.history import Cut, Former, History, Lesson, hashed, lessons, standing
from sites.cases.masks.legend import Legend
from sites.catalogue.case import SPLITS, Case, Split
from sites.catalogue.spec import SiteSpec
from sites.catalogue.studies.joining import each_once, images_by_case
from sites.catalogue.values.findings import states_in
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
    regions: dict[str, str] = {}
    """By file: the fingerprint of the mask or box to which it is cropped."""
    has_findings: bool = False
    """Whether each label holds several."""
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
    history: History = History()

    def fingerprint(self) -> str:
        """Changes with any image, label or split, and tells nothing of file names or patients."""
        cases = [(self.digests[c.file], c.label, c.split) for c in self.cases]
        parts: list[object] = [cases]
        if self.masks:
            parts += [[self.masks.digests[c.file] for c in self.cases], self.masks.legend.names]
        if self.regions:
            parts.append([self.regions[c.file] for c in self.cases])
        if any(case.case_id for case in self.cases):
            parts.append(
                [[self.digests[c.file] for c in own] for own in images_by_case(self.cases)]
            )
        if (history := self.history).cuts:
            cuts = [(cut.number, cut.replaces) for cut in history.cuts]
            parts += [cuts, [(history.batch_of(c), history.gone.get(c.file)) for c in self.cases]]
        return fingerprint(*parts, *history.erased)

    def fingerprints(self) -> list[str]:
        """Today's, and those from before any update, erasure or removal."""
        return [self.fingerprint(), *self.history.fingerprints]

    def content(self) -> str:
        """The same for every split of the same images, labels and masks."""
        masks = self.masks.digests if self.masks else {}
        cases = [(self.digests[c.file], c.label, masks.get(c.file)) for c in self.cases]
        return fingerprint(cases if self.version == 1 else sorted(cases))

    def classes_of(self, case: Case) -> list[str]:
        if self.masks:
            return self.masks.structures[case.file]
        return case.classes(findings=self.has_findings)

    @property
    def has_one_class(self) -> bool:
        """For each case. Otherwise a case also tells of the classes that it lacks."""
        return not (self.masks or self.has_findings)

    def seed_of_draws(self, cases: list[Case]) -> int:
        """Alike in every stage and run on these images, and unknown to whoever lacks them."""
        return derive_seed(0, "draws", [self.digests[case.file] for case in cases])

    def counts(self, split: Split) -> dict[str, int]:
        return self._counted(each_once(self.select(split)))

    def _counted(self, cases: Iterable[Case]) -> dict[str, int]:
        return dict(sorted(Counter(n for case in cases for n in self.classes_of(case)).items()))

    def taught(self, floor: int) -> list[str]:
        if self.floor_counts == "cases":
            return protocol.taught(self.counts("train"), floor)
        held = {(name, c.patient) for c in self.select("train") for name in self.classes_of(c)}
        patients = Counter(name for name, _ in held)
        if self.has_findings:  # Those who lack a finding are summed too, and so need the floor.
            known = ((states_in(c.label).items(), c.patient) for c in self.select("train"))
            spared = {(name, who) for own, who in known for name, is_there in own if not is_there}
            patients &= Counter(name for name, _ in spared)
        return protocol.taught(patients, floor)

    def select(self, split: Split, among: list[str] | None = None) -> list[Case]:
        """A split's cases; in classification, if `among` is given, only those of these classes."""
        cases = [case for case in self.cases if case.split == split]
        if among is None or not self.has_one_class:
            return cases
        return [case for case in cases if case.label in among]

    def lessons(self, floor: int) -> list[Lesson]:
        """What each of the site's turns teaches. No class of under `floor` patients is in one."""
        if not self.history.cuts:
            taught = self.taught(floor)
            return [Lesson(Cut(number=1), self.select("train", taught), taught)]

        def choose(offered: list[Case], done: Sequence[Lesson]) -> tuple[list[Case], list[str]]:
            own = self.model_copy(update={"cases": offered})
            if not self.masks:
                classes = own.taught(floor)
                return own.select("train", classes) if classes else [], classes
            # A mask also says which of the site's structures a case lacks.
            classes = sorted({*own.taught(floor), *(done[-1].classes if done else ())})
            enough = classes and len({case.patient for case in offered}) >= floor
            return offered if enough else [], classes

        return list(lessons(self.select("train"), self.history, choose))

    def waiting(self, floor: int) -> list[Case]:
        """The training cases that the site has, and that no turn teaches."""
        taught = {case.file for each in standing(self.lessons(floor)) for case in each.cases}
        taught |= self.history.gone.keys()
        return [case for case in self.select("train") if case.file not in taught]

    def validation(self, batch: int, among: list[str] | None = None) -> list[Case]:
        """Those that the site had by that batch."""
        return [c for c in self.select("validation", among) if self.history.batch_of(c) <= batch]

    def with_history(self, history: History, **changes: object) -> Self:
        return self.model_copy(update={"history": history.model_copy(update=changes)})

    def at(self, places: Mapping[str, Case]) -> Self:
        """With only the cases whose files `places` names, each where it lies now."""

        def moved(by_file: Mapping[str, Any]) -> dict[str, Any]:
            return {new.file: by_file[file] for file, new in places.items()}

        cases = [
            replace(case, file=new.file, parts=new.parts, mask=new.mask)
            for case in self.cases
            if (new := places.get(case.file))
        ]
        masks = self.masks and self.masks.model_copy(
            update={name: moved(getattr(self.masks, name)) for name in ("digests", "structures")}
        )
        history = self.history.following({file: new.file for file, new in places.items()})
        own = {"cases": cases, "digests": moved(self.digests), "masks": masks, "history": history}
        return self.model_copy(update=own | {"regions": self.regions and moved(self.regions)})

    def as_former(self, cases: Iterable[Case]) -> list[Former]:
        return [
            Former(
                patient=hashed(case),
                digest=self.digests[case.file],
                split=case.split or "train",
                batch=self.history.batch_of(case),
            )
            for case in cases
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
        every = self.lessons(floor)
        taught = sorted({name for lesson in standing(every) for name in lesson.classes})
        cases, joined = each_once(self.cases), any(case.case_id for case in self.cases)
        ids = [case.patient if case.patient_id else "" for case in cases]
        images = [case for lesson in standing(every) for case in lesson.cases]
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
            teaches=taught if self.floor_counts == "patients" or self.history.cuts else None,
            training_cases=len(each_once(images)),
            train_images=self._counted(self.select("train")) if joined else None,
            training_images=len(images) if joined else None,
            splits={split: sum(case.split == split for case in cases) for split in SPLITS},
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
            batches=list(self._batches(every)) if self.history.cuts else None,
            news=self.history.news,
            erased=self.history.erased,
        )

    def _batches(self, every: Sequence[Lesson]) -> Iterator[protocol.Batch]:
        for done, (cut, cases, classes) in enumerate(every, start=1):
            counts, held = self._counted(cases), each_once(self.validation(cut.number))
            yield protocol.Batch(
                **cut.model_dump(include={"number", "period", "replaces"}),
                train={name: counts.get(name, 0) for name in classes},
                cases=len(cases),
                known=sorted({name for each in standing(every[:done]) for name in each.classes}),
                validation=self._counted(held),
                validation_cases=len(held),
            )


def _month(day: date | None) -> date | None:
    """The day itself is that of one patient's visit."""
    return day and day.replace(day=1)
