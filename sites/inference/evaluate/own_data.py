"""The cases on which a model may be evaluated: of its kind, of known classes, and new to it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from fedsim.admission import codes_among_names, grade_refusals, undeclared
from fedsim.errors import InputError, first_few, suggest
from fedsim.io.export import ModelManifest
from fedsim.settings.files import read_toml
from fedsim.settings.sections import Settings
from sites import gate
from sites.cache.folder import cache_path
from sites.cases.manifest import Manifest
from sites.catalogue.case import SPLIT_NAMES, Case
from sites.catalogue.federation import federation_file, read_federation
from sites.catalogue.files import TABLE_NAMES
from sites.catalogue.spec import FILE_NAME, SiteSpec
from sites.catalogue.studies.joining import each_once
from sites.catalogue.survey import survey
from sites.catalogue.tables.shared.specs import has_one_table
from sites.catalogue.values.labels import tidy_label
from sites.errors import DataError
from sites.gate import Kept, admit, admit_for_testing, examine, kept_by, seen_among
from sites.imaging.dicom.headers import read_header
from sites.imaging.formats import scan_files
from sites.inference.evaluate.verdict import SEEN
from sites.inference.intake import SeriesRule, series_name
from sites.inference.trained import TrainedModel

SKIP_ADVICE = "To leave these cases out, give --skip-bad-files."


class Choices(NamedTuple):
    """The options of `fedsim evaluate`."""

    positive: Sequence[str] = ()
    negative: Sequence[str] = ()
    skip_bad_files: bool = False
    series: str | None = None
    cache: Path | None = None
    subgroups: Sequence[str] = ()
    sensitivity: float | None = None

    def for_another(self) -> "Choices":
        """Those that say which cases there are, and so hold for any model."""
        return Choices(skip_bad_files=self.skip_bad_files, series=self.series, cache=self.cache)


class OwnSite(NamedTuple):
    spec: SiteSpec
    manifest: Manifest
    rule: SeriesRule

    def series_of(self, case: Case) -> str | None:
        """Its name. Raises InputError for a series that `predict` would refuse."""
        path = self.spec.path / case.file
        files = [self.spec.path / part for part in case.parts] or scan_files(path)
        if not (header := next(filter(None, map(read_header, files)), None)):
            return None
        try:
            self.rule.choose([header])
        except ValueError as error:
            raise InputError(f"{path} {error}") from None
        return series_name(header)


class OwnData(NamedTuple):
    settings: Settings
    """The model's, with the classes that the user has declared."""
    sites: list[OwnSite]
    left_out: Counter[str]
    unchecked: list[str]
    """The model's sites whose training cases could not be looked for."""
    assumed: list[str]
    """Those whose cases were taken for the run's by the site's name alone."""


class AllSeenError(InputError):
    """No case is new to the model."""

    def __init__(self, run: str, folder: Path, data: OwnData) -> None:
        super().__init__(
            f"The model of run {run} was trained or tuned on every case in {folder}, or on its "
            "patient, so the scores would be inflated. Give cases that it has not seen."
        )
        self.data = data


def own_data(
    model: TrainedModel,
    folder: Path,
    choices: Choices,
    *,
    screening: bool = True,
    only: SiteSpec | None = None,
) -> OwnData:
    """Without `screening`, a class that the model lacks need be neither positive nor negative.

    `only` is the site in `folder`, if the caller has found it already.
    """
    own = model.manifest
    if choices.cache and not choices.cache.is_dir():
        raise InputError(f"{choices.cache} is not a folder. Give --cache the cache of the run.")
    settings = _declared(model.settings, own.classes, choices)
    if not screening:
        settings = settings.model_copy(update={"positive": (), "negative": ()})
    specs = [only] if only else sites_in(folder, own.classes)
    given = (spec.series if choices.series is None else choices.series for spec in specs)
    rules = [SeriesRule.of(own, [] if series is None else [series]) for series in given]
    found = [_admitted(model, *pair, settings) for pair in zip(specs, rules, strict=True)]
    taught, assumed = _taught_cases(own, settings, found, cache_path(choices.cache))
    sites, left_out = [], Counter[str]()
    for site, rule in zip(found, rules, strict=True):
        seen = seen_among(taught, site)
        manifest = site.manifest.spelt_like((*settings.positive, *own.classes))
        known = each_once(case for case in manifest.cases if case.file in seen)
        left_out += Counter(manifest.left_out) + Counter({SEEN: len(known)})
        if cases := [case for case in manifest.cases if case.file not in seen]:
            sites.append(OwnSite(site.spec, manifest.model_copy(update={"cases": cases}), rule))
    if not sites:
        raise AllSeenError(own.run, folder, OwnData(settings, [], left_out, [], assumed))
    if model.task.has_one_class:
        _check_classes(own.classes, settings, sites, [*choices.positive, *choices.negative])
    recorded = {name for s in found for case in s.manifest.cases for name, _ in case.subgroups}
    for name in (name for name in settings.subgroups if name not in recorded):
        raise InputError(
            f"No case in {folder} has a value for '{name}', in a column of a table or in a DICOM "
            "tag. Check its spelling, and repeat --subgroups for each further one."
        )
    # A list of fedsim 0.2 knows its files by their bytes alone, and so no copy in another format.
    checked = {site.spec.name for site in taught if site.pictures}
    unchecked = [name for name in own.sites if name not in checked]
    return OwnData(settings, sites, left_out, unchecked, assumed)


def _declared(settings: Settings, classes: list[str], choices: Choices) -> Settings:
    sides = {"positive": settings.positive, "negative": settings.negative}
    for side, names in zip(list(sides), (choices.positive, choices.negative), strict=True):
        if names and not settings.positive:
            raise InputError(f"This model was trained without 'positive'. Leave out --{side}.")
        for name in map(tidy_label, names):
            known = name in (*classes, *sides["positive"], *sides["negative"])
            if not known:
                sides[side] += (name,)
            elif (name in sides["positive"]) != (side == "positive"):
                other = "negative" if side == "positive" else "positive"
                raise InputError(f"'{name}' counts as {other} already. Leave it out of --{side}.")
    subgroups = tuple(dict.fromkeys(name.strip() for name in choices.subgroups))
    if not all(subgroups):
        raise InputError("--subgroups is empty. Give the name of a column or of a DICOM tag.")
    return settings.model_copy(
        update=sides | {"skip_bad_files": choices.skip_bad_files, "subgroups": subgroups}
    )


def sites_in(folder: Path, classes: list[str]) -> list[SiteSpec]:
    """The folder is one site, or a federation of several."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the one with your labelled images.")
    if file := federation_file(folder):
        _refuse_a_site(file, classes)
    inner = (_is_site(child, classes) for child in _children(folder).values())
    if file or (not _is_site(folder, classes) and any(inner)):
        return read_federation(folder).sites
    # The federation around a site may say what its columns, labels and mask values mean.
    around = read_federation(folder.parent).sites if federation_file(folder.parent) else []
    listed = [spec for spec in around if spec.path == folder]
    if not listed and has_one_table(folder):
        return read_federation(folder).sites
    return listed or [SiteSpec(name=folder.name, path=folder)]


def _refuse_a_site(path: Path, classes: list[str]) -> None:
    """With a federation.toml inside it, a site's class folders would be taken for sites."""
    file, folder = read_toml(path), path.parent
    aliases = file["aliases"] if isinstance(file.get("aliases"), dict) else {}
    named = [*classes, *map(tidy_label, aliases)]
    is_federation = file.keys() & {"sites", "order", "table"} or has_one_table(folder)
    if not is_federation and _is_site(folder, named, splits=()):
        raise InputError(
            f"{folder} is one site, and a {FILE_NAME} belongs beside a site, not in it. "
            f"Move that file to {folder.parent}."
        )


def _is_site(folder: Path, classes: list[str], splits: Iterable[str] = SPLIT_NAMES) -> bool:
    """Whether it holds a table, or the folder of a split or of a class."""
    inside = _children(folder)
    return bool(inside.keys() & {*TABLE_NAMES, *splits}) or any(
        _is_class(inside[name], {*classes} - {name}) for name in inside.keys() & classes
    )


def _is_class(folder: Path, others: set[str]) -> bool:
    """Not so a site that is named like one: it holds a table, or the folders of other classes."""
    inside = _children(folder)
    in_splits = (name for split in inside.keys() & SPLIT_NAMES for name in _children(inside[split]))
    return inside.keys().isdisjoint(TABLE_NAMES) and others.isdisjoint((*inside, *in_splits))


def _children(path: Path) -> dict[str, Path]:
    try:
        return {tidy_label(c.name): c for c in path.iterdir()} if path.is_dir() else {}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def _admitted(model: TrainedModel, spec: SiteSpec, rule: SeriesRule, settings: Settings) -> Kept:
    spec = under_rule(spec, rule, settings)
    try:
        site = admit_for_testing(spec, settings, every_frame=model.scores_every_frame)
    except DataError as error:
        raise DataError(error.problems, SKIP_ADVICE * (gate.SKIP_ADVICE in str(error))) from None
    if site.manifest.is_volume != model.manifest.is_volume:
        kinds = ("2D images", "3D volumes")
        raise InputError(
            f"{spec.path} holds {kinds[site.manifest.is_volume]}, and this model reads "
            f"{kinds[model.manifest.is_volume]}. Give another folder or another model."
        )
    return site


def under_rule(spec: SiteSpec, rule: SeriesRule, settings: Settings) -> SiteSpec:
    """A site has one rule, so it takes that which suits it best."""
    rules = [*rule.wanted, *[None] * rule.or_only]
    specs = [spec.model_copy(update={"series": each}) for each in rules]

    if not specs[1:]:
        return specs[0]
    listings = [survey(each, settings.task) for each in specs]
    fits = [
        (not found.problems, bool(each.series), len(found.cases))
        for each, found in zip(specs, listings, strict=True)
    ]
    best = [place for place, fit in enumerate(fits) if fit == max(fits)]
    if any(listings[place].cases != listings[best[0]].cases for place in best):
        names = " and ".join(repr(rules[place]) for place in best)
        raise InputError(
            f"{spec.path} has the series {names}, and the model learnt from each. "
            "Choose one with --series."
        )
    return specs[best[0]]


def _taught_cases(
    model: ModelManifest, settings: Settings, sites: Sequence[Kept], cache: Path
) -> tuple[list[Kept], list[str]]:
    """The run's lists of cases: from its cache, or drawn again from `sites` and proved.

    A site of the model for which there is neither is missing. A private run leaves nothing to
    prove a list by, so there the site's name must do. Those sites are returned too.
    """
    named = (sites[0].spec.model_copy(update={"name": name}) for name in model.sites)
    known = [kept for spec in named if (kept := kept_by(model.run, spec, cache))]
    kept_names = {site.spec.name for site in known}
    lost = {name: own for name, own in model.data.items() if name not in kept_names}
    by_content = {own.content: name for name, own in lost.items()}
    # The run may have left out copies, so a site of the same name is tried too.
    names = [by_content.get(site.manifest.content(), site.spec.name) for site in sites]
    suspects = {
        name: site._replace(spec=site.spec.model_copy(update={"name": name}))
        for name, site in zip(names, sites, strict=True)
        if name in lost
    }
    plain = settings.model_copy(update={"subgroups": ()})
    examined = [examine(site.spec, plain) for site in suspects.values()]
    drawn = admit(examined, plain, None).manifests if examined else {}
    for name, site in suspects.items():
        again = drawn.get(name, site.manifest)
        if lost[name].is_token or again.fingerprint() == lost[name].data:
            known.append(site._replace(manifest=again))
        elif lost[name].content in (site.manifest.content(), again.content()):
            raise InputError(
                f"{site.spec.path} holds the cases that the model learnt from as '{name}', and "
                "which of them were held out cannot be worked out here. Give --cache the cache "
                "of that run, or evaluate other cases."
            )
    return known, [name for name in suspects if lost[name].is_token]


def _check_classes(
    classes: list[str], settings: Settings, sites: list[OwnSite], declared: list[str]
) -> None:
    labels = {site.spec.name: {case.label for case in site.manifest.cases} for site in sites}
    present = {label for own in labels.values() for label in own}
    for name in declared:
        if tidy_label(name) not in present:
            raise InputError(f"No case has the class '{name}'. {suggest(name, present)}")
    for refusal in grade_refusals(present, settings):
        raise InputError(refusal.text)
    known = {*classes, *settings.positive, *settings.negative}
    mapping = (
        f"If they are other names for {first_few(classes, 12)}, give them as aliases in a "
        f"{FILE_NAME} beside the site's folder"
    )
    for site, own in labels.items():
        if codes := first_few(codes_among_names(own, classes), 12):
            raise InputError(f"{site} has the codes {codes} where the model has names. {mapping}.")
        if not own & known:
            unknown = first_few(sorted(own), 12)
            raise InputError(f"{site} has none of the model's classes, only {unknown}. {mapping}.")
        if unknown := first_few(undeclared(own, classes, settings), 12):
            raise InputError(
                f"The model does not know {unknown} at {site}, so these cases count neither as "
                f"{' or '.join(settings.positive)} nor as free of it. {mapping}. If not, declare "
                "each with --positive or --negative."
            )
