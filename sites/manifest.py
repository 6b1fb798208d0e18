"""A site's cases as a run first found them: checked, split and fingerprinted."""

import logging
from collections import Counter
from collections.abc import Callable
from datetime import date

from pydantic import BaseModel

from fedsim.config import Settings
from fedsim.errors import InputError, first_few
from fedsim.fingerprints import fingerprint
from sites.case import Case, Split
from sites.decoding import inspect_each, mixed_dimensions
from sites.errors import DataChangedError, DataError
from sites.federation import SiteSpec
from sites.reading import case_fingerprint, read_case
from sites.splits import split_cases
from sites.survey import survey

SKIP_ADVICE = "To leave bad files out, run with --set skip_bad_files=true."


class Manifest(BaseModel):
    cases: list[Case]
    digests: dict[str, str]
    """The fingerprint of each file's content."""
    is_volume: bool = False
    left_out: dict[str, int] = {}
    """How many rows or files were "unlabelled", "unmatched" or "unreadable", where any were."""
    earliest_at_most: date | None = None
    """Where day and month cannot be told apart: the latest that `earliest` can truly be."""

    def fingerprint(self) -> str:
        """Changes with any image, label or split, and tells nothing of file names or patients."""
        return fingerprint([(self.digests[c.file], c.label, c.split) for c in self.cases])

    def counts(self, split: Split) -> dict[str, int]:
        return dict(sorted(Counter(c.label for c in self.cases if c.split == split).items()))

    def earliest(self) -> date | None:
        return min((case.acquired for case in self.cases if case.acquired), default=None)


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
    listing = survey(spec)
    if listing.cases and not any(case.label for case in listing.cases):
        problem = f"{spec.path} has masks but no labels, and classification needs them."
        raise DataError([f"{problem} Fill in a label column, or leave the site out."])

    def inspect(case: Case) -> tuple[str, bool]:
        digest = case_fingerprint(spec.path, case)
        if (volume := known(digest)) is None:
            volume = read_case(spec.path, case, settings.image).is_volume
        return digest, volume

    digests, is_volume, unreadable = {}, {}, listing.unreadable
    for case, result in inspect_each(listing.cases, inspect):
        if isinstance(result, InputError):
            unreadable.append(str(result))
        else:
            digests[case.file], is_volume[case.file] = result
    unreadable = list(dict.fromkeys(unreadable))  # A damaged slice also fails its series.
    problems = listing.problems + mixed_dimensions(spec.path, is_volume)
    if unreadable and not (settings.skip_bad_files and digests):
        raise DataError(problems + unreadable, advice=SKIP_ADVICE if digests else "")
    if problems:
        raise DataError(problems)
    for warning in (*listing.warnings, *(f"Skipped: {problem}" for problem in unreadable)):
        logging.getLogger("sites").warning("%s", warning)
    cases = [case for case in listing.cases if case.file in digests]
    return Manifest(
        cases=split_cases(
            cases, settings.split, settings.split_seed, spec.name, spec.hospital, digests
        ),
        digests=digests,
        is_volume=any(is_volume.values()),
        left_out=dict(listing.left_out + Counter(unreadable=len(unreadable))),
        earliest_at_most=listing.earliest_at_most,
    )


def check_labels_unchanged(manifest: Manifest, spec: SiteSpec) -> None:
    """Refuse to go on under labels that have since been corrected. Images may have gone."""
    now = {case.file: case for case in survey(spec).cases}
    if changed := [
        old.file
        for old in manifest.cases
        if (new := now.get(old.file)) and (new.label, new.patient) != (old.label, old.patient)
    ]:
        raise DataChangedError(
            f"{spec.path}: the label or patient of {first_few(changed)} has changed."
        )
