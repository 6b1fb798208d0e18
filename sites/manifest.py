"""A site's cases as a run first found them: checked, split and fingerprinted."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from typing import NamedTuple

from pydantic import BaseModel

from fedsim.config import Settings
from fedsim.errors import InputError, first_few
from fedsim.fingerprints import fingerprint
from sites.case import Case, Split
from sites.decoding import inspect_each, mixed_dimensions
from sites.errors import DataChangedError, DataError
from sites.federation import SiteSpec
from sites.masks import Legend, MaskValues, inspect_mask, make_legend
from sites.reading import case_fingerprint, mask_fingerprint, read_case
from sites.splits import split_cases
from sites.survey import survey

SKIP_ADVICE = "To leave bad files out, run with --set skip_bad_files=true."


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
    """How many rows or files were "unlabelled", "unmatched" or "unreadable", where any were."""
    earliest_at_most: date | None = None
    """Where day and month cannot be told apart: the latest that `earliest` can truly be."""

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
        return fingerprint([(self.digests[c.file], c.label, masks.get(c.file)) for c in self.cases])

    def classes_of(self, case: Case) -> list[str]:
        return self.masks.structures[case.file] if self.masks else [case.label]

    def counts(self, split: Split) -> dict[str, int]:
        counts = Counter(name for case in self.select(split) for name in self.classes_of(case))
        return dict(sorted(counts.items()))

    def select(self, split: Split, among: list[str] | None = None) -> list[Case]:
        """A split's cases; in classification, if `among` is given, only those of these classes."""
        return [
            case
            for case in self.cases
            if case.split == split and (self.masks or among is None or case.label in among)
        ]

    def earliest(self) -> date | None:
        return min((case.acquired for case in self.cases if case.acquired), default=None)


class _Found(NamedTuple):
    digest: str
    is_volume: bool
    mask: tuple[str, MaskValues] | None = None


def list_cases(spec: SiteSpec) -> list[Case]:
    """The site's cases in order of file name. At a site with only masks, labels are blank."""
    listing = survey(spec)
    if problems := listing.problems + listing.unreadable:
        raise DataError(problems)
    return listing.cases


def build_manifest(
    spec: SiteSpec, settings: Settings, known: Callable[[str], bool | None]
) -> Manifest:
    """Decode every image now, so that none fails in mid-run.

    `known` says of a digest whether it is a volume, or None if it has not been decoded before.
    """
    listing = survey(spec, settings.task, settings.subgroups)
    segments = settings.task == "segmentation"
    if listing.cases and not (segments or any(case.label for case in listing.cases)):
        problem = f"{spec.path} has masks but no labels, and classification needs them."
        raise DataError([f"{problem} Give --task segmentation, or fill in a label column."])

    def inspect(case: Case) -> _Found:
        digest = case_fingerprint(spec.path, case)
        if not segments and (volume := known(digest)) is not None:
            return _Found(digest, volume)
        scan = read_case(spec.path, case, settings.image)
        if not segments:
            return _Found(digest, scan.is_volume)
        values = inspect_mask(spec.path, case, scan, settings.image)
        return _Found(digest, scan.is_volume, (mask_fingerprint(spec.path, case), values))

    found, unreadable = {}, listing.unreadable
    for case, result in inspect_each(listing.cases, inspect):
        if isinstance(result, InputError):
            unreadable.append(str(result))
        else:
            found[case.file] = result
    unreadable = list(dict.fromkeys(unreadable))  # A damaged slice also fails its series.
    is_volume = {file: each.is_volume for file, each in found.items()}
    problems = listing.problems + mixed_dimensions(spec.path, is_volume)
    if unreadable and not (settings.skip_bad_files and found):
        raise DataError(problems + unreadable, advice=SKIP_ADVICE if found else "")
    if problems:
        raise DataError(problems)
    for warning in (*listing.warnings, *(f"Skipped: {problem}" for problem in unreadable)):
        logging.getLogger("sites").warning("%s", warning)
    cases = [case for case in listing.cases if case.file in found]
    digests = {file: each.digest for file, each in found.items()}
    masks = _masks(spec, found) if segments else None
    strata = cases
    if masks:  # Labels stratify where there are any, so that both tasks have the same split.
        strata = [replace(c, label=c.label or "+".join(masks.structures[c.file])) for c in cases]
    strata = split_cases(
        strata, settings.split, settings.split_seed, spec.name, spec.hospital, digests
    )
    return Manifest(
        cases=[replace(c, split=split.split) for c, split in zip(cases, strata, strict=True)],
        digests=digests,
        masks=masks,
        is_volume=any(is_volume.values()),
        left_out=dict(listing.left_out + Counter(unreadable=len(unreadable))),
        earliest_at_most=listing.earliest_at_most,
    )


def check_labels_unchanged(manifest: Manifest, spec: SiteSpec, settings: Settings) -> None:
    """Refuse to go on under labels that have since been corrected. Images may have gone."""
    now = {case.file: case for case in survey(spec, settings.task).cases}

    def differs(old: Case, new: Case) -> bool:
        masks = manifest.masks if (spec.path / new.mask).exists() else None
        redrawn = masks is not None and mask_fingerprint(spec.path, new) != masks.digests[old.file]
        return redrawn or (new.label, new.patient) != (old.label, old.patient)

    if changed := [c.file for c in manifest.cases if c.file in now and differs(c, now[c.file])]:
        raise DataChangedError(
            f"{spec.path}: the label, mask or patient of {first_few(changed)} has changed."
        )


def _masks(spec: SiteSpec, found: dict[str, _Found]) -> Masks:
    masks = {file: each.mask for file, each in found.items() if each.mask}
    legend = make_legend(spec, [values for _, values in masks.values()])
    return Masks(
        legend=legend,
        digests={file: digest for file, (digest, _) in masks.items()},
        structures={file: legend.structures(values) for file, (_, values) in masks.items()},
    )
