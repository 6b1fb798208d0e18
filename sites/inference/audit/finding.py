"""Find a run's sites in a folder, each with the cases and the split that it had in that run."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fedsim.errors import InputError, first_few
from fedsim.privacy.accountant import cost_of
from fedsim.privacy.curator import Curator
from sites.cases.manifest import Manifest
from sites.catalogue.federation import federation_file, read_federation, site_in
from sites.catalogue.spec import SiteSpec
from sites.client.kit import FILE_NAME, Kit
from sites.errors import DataChangedError, DataError
from sites.gate import Examination, Kept, LookCache, admit, examine, kept_by, revised, with_classes
from sites.inference.audit.stored import Stored
from sites.privacy import describing

_DEVIATIONS = 6


class Found(NamedTuple):
    spec: SiteSpec
    manifest: Manifest
    verified: bool
    """Whether these are surely the run's cases, on the same sides."""


def sites_in(
    folder: Path, stored: Stored, guests: Mapping[str, Path]
) -> tuple[list[SiteSpec], Path | None]:
    """The run's sites in a federation, a site's own folder or a kit; and the cache of a kit.

    `guests` joined the run from other folders, and belong to a federation that has all the rest.
    """
    folder, cache = folder.expanduser().resolve(), None
    if (folder / FILE_NAME).is_file():
        kit = Kit.open({"kit": str(folder)})
        specs, cache = [kit.site], kit.cache
    elif _is_one_site(folder, stored.sites):
        specs = site_in(folder)
    else:
        specs = read_federation(folder, whole=False).sites
        if (absent := stored.sites.keys() - {spec.name for spec in specs}) <= guests.keys():
            outside = {name: guests[name] for name in absent}
            specs = read_federation(folder, outside, whole=False).sites
    by_name = {spec.name: spec for spec in specs}
    if not (own := [by_name[name] for name in stored.sites if name in by_name]):
        raise InputError(
            f"{folder} holds no site of run {stored.run}, whose sites are "
            f"{first_few(stored.sites, 12)}. Give --data a folder that holds one of them."
        )
    return own, cache


def find_cases(specs: Sequence[SiteSpec], stored: Stored, cache: Path) -> list[Found]:
    """From the run's own lists where the cache has them. The others are split again."""
    kept: dict[str, Kept] = {}
    for spec in specs:
        if own := kept_by(stored.run, spec, cache) or kept_by(stored.parent, spec, cache):
            try:
                manifest = revised(own, stored.settings, trained=False, may_trim=False)
            except (DataChangedError, DataError) as error:
                raise _other_data(spec, stored, str(error)) from error
            if _matches(manifest, spec, stored):
                kept[spec.name] = own._replace(manifest=manifest)
    listed, looks = {*kept}, LookCache(cache, stored.settings.image)
    lost = [
        examine(with_classes(spec, stored.sites[spec.name].classes), stored.settings, looks)
        for spec in specs
        if spec.name not in listed
    ]
    for index, site in enumerate(lost):
        splits = [*_splits(lost[index:], stored, cache, [*kept.values()])]
        if not (same := [each for each in splits if _matches(each, site.spec, stored)]):
            raise _other_data(site.spec, stored, _difference(splits[0], site.spec, stored))
        if not stored.has_fingerprints:
            _check_counts(same[0], site.spec, stored)
        kept[site.spec.name] = Kept(site.spec, same[0], site.pictures)
    return [
        Found(spec, kept[spec.name].manifest, stored.has_fingerprints or spec.name in listed)
        for spec in specs
    ]


def _is_one_site(folder: Path, names: Collection[str]) -> bool:
    if folder.name not in names or not folder.is_dir():
        return False
    return not (federation_file(folder) or any((folder / name).is_dir() for name in names))


def _splits(
    sites: Sequence[Examination], stored: Stored, cache: Path, kept: Sequence[Kept]
) -> Iterator[Manifest]:
    """The ways in which the first site may have been split, the likeliest first.

    A simulation splits its sites together and a newcomer after them. A deployed one is alone.
    """
    ways = [(sites, kept), (sites[:1], kept), (sites[:1], [])]
    for together, before in ways[-1:] if stored.deployed else ways:
        admission = admit(together, stored.settings, cache, before, whole=False)
        if error := admission.errors().get(sites[0].spec.name):
            raise _other_data(sites[0].spec, stored, str(error))
        yield admission.manifests[sites[0].spec.name]


def _matches(manifest: Manifest, spec: SiteSpec, stored: Stored) -> bool:
    return not stored.has_fingerprints or manifest.fingerprint() == stored.sites[spec.name].data


def _difference(manifest: Manifest, spec: SiteSpec, stored: Stored) -> str:
    if manifest.content() == stored.sites[spec.name].content:
        return "It has the run's images and labels, but they are not split as they were."
    return "Its images or labels are not those that the site described."


def _check_counts(manifest: Manifest, spec: SiteSpec, stored: Stored) -> None:
    """All that can be held against a noisy description: about as many patients in each class."""
    told, privacy = stored.sites[spec.name], stored.settings.privacy
    cases, own = Counter(case.patient for case in manifest.cases), dict.fromkeys(told.taught, 0.0)
    for case in manifest.select("train"):
        for name in own.keys() & manifest.classes_of(case):
            own[name] += 1 / cases[case.patient]
    bound = 1.0 if manifest.has_one_class else math.sqrt(1 + len(privacy.classes))
    curator = Curator(privacy.epsilon and cost_of(privacy.epsilon, privacy.delta))
    slack = _DEVIATIONS * curator.deviation(bound, describing.SHARE / 2) + told.min_class_size
    if manifest.is_volume != told.is_volume or not any(own.values()):
        raise _other_data(spec, stored, "It has no training case of the kind that the site taught.")
    for name, count in own.items():
        if abs(count - told.train[name]) > slack:
            cause = (
                f"It has {count:.0f} training patients of '{name}', not about {told.train[name]}."
            )
            raise _other_data(spec, stored, cause)


def _other_data(spec: SiteSpec, stored: Stored, cause: str) -> InputError:
    return InputError(
        f"{spec.path} is not the data that {spec.name} had in run {stored.run}. {cause}\n"
        "Give --data the folder as it was then, and --cache the cache that the run used. A run "
        "whose images have been deleted, or whose patient was erased, can no longer be audited."
    )
