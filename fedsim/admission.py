"""The rules by which sites are let into a run, judged from what they say of their data.

The server holds every run against them before any training, and `fedsim check` does the same.
"""

import json
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from itertools import combinations, permutations
from typing import NamedTuple

from fedsim.config import Settings
from fedsim.errors import InputError, first_few, suggest
from fedsim.overrides import flatten
from fedsim.protocol import SOLE_STRUCTURE, Holdings, SplitName
from fedsim.vocabulary import (
    codes_among_names,
    is_unnamed,
    may_be_cancer,
    means_any_cancer,
    nearly_identical,
)

Sites = Mapping[str, Holdings]

MOST_CLASSES = 400
"""A reply holds some kilobytes of counts for each, and has only so much room."""


class Refusal(NamedTuple):
    kind: str
    text: str
    sites: tuple[str, ...] = ()
    """Those that it concerns, unless that is all of them."""


def check_federation(
    sites: Sites,
    settings: Settings,
    *,
    ordered: bool = True,
    given: Collection[str] = (),
    members: Collection[str] = (),
) -> None:
    """Raise for the first of the `refusals`."""
    for refusal in refusals(sites, settings, ordered=ordered, given=given, members=members):
        raise InputError(refusal.text)


def refusals(
    sites: Sites,
    settings: Settings,
    *,
    ordered: bool = True,
    given: Collection[str] = (),
    members: Collection[str] = (),
    complete: bool = True,
) -> Iterator[Refusal]:
    """`ordered` if no date decides the order. `given` are the settings that the user named, and
    `members` the sites that were let in before.

    Unless the sites are `complete`, only what no further site could put right is refused.
    """
    newcomers = {name: site for name, site in sites.items() if name not in members}
    yield from _dimensions(sites, settings)
    yield from _sizes(sites, settings)
    yield from _intensities(sites) if newcomers else ()
    yield from () if members else _windows(sites)
    if not ordered and settings.schedule in ("chronological", "reverse"):
        yield from _ambiguous_order(sites)
    if not complete:
        return
    labels = {label for site in sites.values() for label in site.classes}
    if settings.task == "segmentation":
        yield from [*_structures(sites, labels)] or _mask_values(sites, newcomers)
    else:
        yield from _classes(labels)
        named = [*_codes(sites, newcomers)] or [*_named_classes(settings, labels)]
        yield from named or _unknown_classes(sites, newcomers, settings)
    for name in settings.subgroups:
        if not any(name in site.subgroups for site in sites.values()):
            yield Refusal(
                "settings",
                f"subgroups names '{name}', but no site's table has values in such a column. "
                """Check its spelling. Several go in a list: --set 'subgroups=["a", "b"]'.""",
            )
    for pattern, reason in _idle(sites, settings).items():
        for key in (key for key in sorted(given) if re.fullmatch(pattern, key)):
            yield Refusal(
                "settings", f"The setting {key} would do nothing: {reason}. Leave it out."
            )


def idle_absence(key: str) -> str:
    return (
        f"The setting {key} would do nothing: in a simulation no site stays away. "
        "Leave it out, or run with --superlink."
    )


def too_many_classes(where: str, labels: Collection[str]) -> str:
    return (
        f"{where} has {len(labels):,} classes ({first_few(sorted(labels), 3)}), and a model learns "
        f"{MOST_CLASSES} at most. Check that the labels are read from the right column or folders, "
        "or join classes under [aliases] in federation.toml."
    )


def undeclared(labels: Collection[str], known: Collection[str], settings: Settings) -> list[str]:
    """Those that a model of the `known` classes could count neither as cancer nor as none."""
    said = {*known, *settings.positive, *settings.negative}
    return sorted({*labels} - said) if settings.positive else []


def undeclared_advice(site: str, labels: list[str], settings: Settings) -> str:
    def listed(names: Collection[str]) -> str:
        return json.dumps([*names, *labels], ensure_ascii=False)

    return (
        f"Nothing says whether {first_few(repr(label) for label in labels)} at {site} is "
        "malignant, and cancers must not count as healthy. If it is another name for a class, "
        "say so under [aliases] in federation.toml. Otherwise name it, as in "
        f"--set {shlex.quote(f'positive={listed(settings.positive)}')} or "
        f"--set {shlex.quote(f'negative={listed(settings.negative)}')}."
    )


def _dimensions(sites: Sites, settings: Settings) -> Iterator[Refusal]:
    volumes = [name for name, site in sites.items() if site.is_volume]
    if volumes and (flat := [name for name in sites if name not in volumes]):
        yield Refusal(
            "dimensions",
            f"One model cannot learn from both 2D images (at {first_few(flat)}) and 3D volumes "
            f"(at {first_few(volumes)}). Make a federation of each kind.",
            tuple(flat if len(flat) < len(volumes) else volumes),
        )
    elif volumes and settings.zero_shot.model:
        yield Refusal(
            "settings", "CLIP reads images, and these sites hold volumes. Unset zero_shot.model."
        )


def _sizes(sites: Sites, settings: Settings) -> Iterator[Refusal]:
    for name, site in sites.items():
        if site.taught:
            continue
        advice = "accept that with --set min_class_size=1"
        if site.min_class_size > settings.min_class_size:
            advice = f"ask {name} to lower the site's own min_class_size"
        yield Refusal(
            "size",
            f"Too few training cases at '{name}' ({site.splits['train']}): a site needs at least "
            f"{site.min_class_size} in one class, or what it sends would describe single patients. "
            f"Add cases, leave the site out, or {advice}.",
            (name,),
        )


def _intensities(sites: Sites) -> Iterator[Refusal]:
    windowed = [name for name, site in sites.items() if site.windowed]
    if windowed and (unsaid := [name for name, site in sites.items() if site.unscaled]):
        yield Refusal(
            "intensities",
            f"There is CT at {first_few(windowed)}, and files at {first_few(unsaid)} do not say "
            "whether they are CT too, so the same tissue would look different. If they hold "
            "Hounsfield units, give --set image.modality=CT. If not, give their own code, such as "
            "MR, and no image gets the CT window.",
            tuple(unsaid),
        )


def _windows(sites: Sites) -> Iterator[Refusal]:
    for name, site in sites.items():
        if site.unmet_window:
            window = ", ".join(f"{value:g}" for value in site.unmet_window)
            yield Refusal(
                "intensities",
                f"The CT files at {name} ask for the window [{window}], and the default one for "
                f"soft tissue would hide most of that. Give --set 'image.window=[{window}]', or "
                "[40, 400] if soft tissue is what matters.",
                (name,),
            )


def _ambiguous_order(sites: Sites) -> Iterator[Refusal]:
    dated = [(site, site.joined) for site in sites.values() if site.joined]
    for (one, first), (other, second) in combinations(dated, 2) if len(dated) == len(sites) else ():
        if max(first, second) <= min(one.joined_at_most or first, other.joined_at_most or second):
            for site in (site for site in (one, other) if site.joined_at_most):
                yield Refusal(
                    "date",
                    f"Ambiguous dates leave open whether {one.site} or {other.site} came first. "
                    f'Put date_order = "dmy" or "mdy" under [sites.{site.site}] in '
                    "federation.toml.",
                    (site.site,),
                )


def _structures(sites: Sites, labels: set[str]) -> Iterator[Refusal]:
    if SOLE_STRUCTURE in labels and len(labels) > 1:
        sole = [name for name, site in sites.items() if SOLE_STRUCTURE in site.classes]
        yield Refusal(
            "classes",
            f"The masks at {first_few(sole)} hold one structure, and those elsewhere hold "
            f"{first_few(sorted(labels - {SOLE_STRUCTURE}))}. Say which values are the same "
            "structure, under [structures] in federation.toml, as in lesion = [1, 255].",
        )


def _mask_values(sites: Sites, newcomers: Sites) -> Iterator[Refusal]:
    """Structures match by name, and one that has none is called by its value."""
    for name, site in sites.items():
        values = set(filter(is_unnamed, site.classes))
        for other in sites.values() if values else ():
            if values.isdisjoint(other.classes) and {name, other.site} & newcomers.keys():
                yield Refusal(
                    "classes",
                    f"The masks at {name} hold the values {first_few(sorted(values))}, and those "
                    f"at {other.site} hold {first_few(other.classes)}. Say which structure each "
                    "value is, under [structures] in federation.toml, as in liver = [1, 128].",
                    (name,),
                )
                break


def _classes(labels: set[str]) -> Iterator[Refusal]:
    if len(labels) == 1:
        yield Refusal(
            "classes",
            f"Every case has the label '{min(labels)}', so there is nothing to tell apart. "
            "Check the label column, or the class folders.",
        )
    if len(labels) > MOST_CLASSES:
        yield Refusal("classes", too_many_classes("The federation", labels))


def _codes(sites: Sites, newcomers: Sites) -> Iterator[Refusal]:
    coded = {}
    for site, other in permutations(sites.values(), 2):
        apart = site.group and other.group and site.group != other.group
        meet = not apart and {site.site, other.site} & newcomers.keys()
        if meet and (codes := codes_among_names(site.classes, other.classes)):
            coded[site.site] = (
                f"{site.site} has the codes {first_few(codes)} where {other.site} has names, such "
                f"as {first_few(other.classes, 3)}. Say what each code means, under "
                f'[sites.{site.site}.aliases] in federation.toml, as in "{codes[0]}" = "its name".'
            )
    yield from (Refusal("classes", text, (name,)) for name, text in coded.items())


def _named_classes(settings: Settings, labels: set[str]) -> Iterator[Refusal]:
    positive, negative = set(settings.positive), set(settings.negative)
    for key, names in (("positive", positive), ("negative", negative)):
        for name in sorted(names - labels):
            yield Refusal(
                "settings",
                f"{key} names '{name}', which is no class. {suggest(name, labels)} "
                f"""Several go in a list: --set '{key}=["a", "b"]'.""",
            )
    if both := sorted(positive & negative):
        yield Refusal("settings", f"Both positive and negative name {first_few(both)}. Choose one.")
    if positive and labels <= positive:
        yield Refusal("settings", "positive names every class. Leave out those not malignant.")


def _unknown_classes(sites: Sites, newcomers: Sites, settings: Settings) -> Iterator[Refusal]:
    known = {
        label for name, site in sites.items() if name not in newcomers for label in site.classes
    }
    if not known:
        # A site that calls cancer what the run calls it means something else by its other names.
        fluent = [site for site in sites.values() if site.classes.keys() & settings.positive]
        known = {label for site in fluent for label in site.classes}
        # Even so, a cancer is negative only if all of them set it apart from a particular one.
        apart = {one for one in known if all(one in site.classes for site in fluent)}
        if any(map(means_any_cancer, settings.positive)):
            apart = set()
        known -= {one for one in known - apart if may_be_cancer(one)}
        known -= {one for one in known for name in settings.positive if nearly_identical(one, name)}
    for name, site in newcomers.items():
        if unknown := undeclared(site.classes, known, settings):
            yield Refusal("classes", undeclared_advice(name, unknown, settings), (name,))


def _idle(sites: Sites, settings: Settings) -> dict[str, str]:
    """Patterns of settings that have nothing to act on in this data, with the reason."""

    def nowhere(field: str) -> bool:
        return not any(getattr(site, field) for site in sites.values())

    def all_give(split: SplitName) -> bool:
        given = all(split in site.given_splits for site in sites.values())
        return given and not settings.split.folds

    every_case_given = all(site.given_splits for site in sites.values())
    no_2d_dicom = nowhere("modalities") or not nowhere("is_volume")
    whole_turns = settings.rotation > 0 and settings.rotation % len(sites) == 0
    by_group = flatten(settings.model_dump()).get("router.by") == "group"
    facts = [
        (r"volume\..*|image\.volume", nowhere("is_volume"), "these are 2D images"),
        (r"image\.fit", not nowhere("is_volume"), "these are volumes"),
        (r"image\.frame", nowhere("loops"), "no case is a cine loop"),
        (r"image\.window", nowhere("windowed"), "no image is in Hounsfield units"),
        (
            r"image\.use_file_window",
            settings.image.use_file_window and no_2d_dicom,
            "no image is 2D DICOM",
        ),
        (r"rotation", whole_turns, f"that many turns bring {len(sites)} sites back to their order"),
        (r"image\.percentiles", nowhere("stretched"), "no image is scaled by its percentiles"),
        (r"split\.test", every_case_given, "the sites give every case its split"),
        (r"split\.(validation|seed)", all_give("validation"), "the sites give every split"),
        (r"router\.by", by_group and nowhere("group"), "no site names a group"),
    ]
    return {pattern: reason for pattern, holds, reason in facts if holds}
