"""Hold a federation against all the rules. Those about images and settings are here too."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import combinations

from fedsim.admission.labels import grade_refusals, label_refusals, list_refusals
from fedsim.admission.refusal import Refusal, Sites
from fedsim.errors import InputError, first_few
from fedsim.metrics.subgroups import grouping
from fedsim.protocol import SplitName
from fedsim.settings.files import flatten
from fedsim.settings.sections import Settings
from fedsim.tasks import TASKS


def check_federation(
    sites: Sites,
    settings: Settings,
    *,
    ordered: bool = True,
    given: Collection[str] = (),
    members: Collection[str] = (),
    begun: bool = False,
) -> None:
    """Raise for the first of the `refusals`."""
    found = refusals(sites, settings, ordered=ordered, given=given, members=members, begun=begun)
    for refusal in found:
        raise InputError(refusal.text)


def refusals(
    sites: Sites,
    settings: Settings,
    *,
    ordered: bool = True,
    given: Collection[str] = (),
    members: Collection[str] = (),
    begun: bool = False,
    complete: bool = True,
) -> Iterator[Refusal]:
    """`ordered` if no date decides the order. `given` are the settings that the user named, and
    `members` the sites that were let in before. A run that has `begun` keeps its window.

    Unless the sites are `complete`, only what no further site could put right is refused.
    """
    newcomers = {name: site for name, site in sites.items() if name not in members}
    yield from _dimensions(sites, settings)
    yield from _sizes(sites, settings)
    yield from _intensities(sites) if newcomers else ()
    yield from () if members or begun else _windows(sites)
    if not ordered and settings.schedule in ("chronological", "reverse"):
        yield from _ambiguous_order(sites)
    yield from list_refusals(sites, settings) if newcomers else ()
    yield from grade_refusals([name for own in sites.values() for name in own.classes], settings)
    if not complete:
        return
    yield from label_refusals(sites, newcomers, settings)
    yield from _subgroups(sites, settings)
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


def _subgroups(sites: Sites, settings: Settings) -> Iterator[Refusal]:
    listed = {value.casefold() for value in settings.privacy.subgroup_values}
    for name in settings.subgroups:
        bands: list[str] = []
        with suppress(InputError):  # Then it is a column's own name, or a site has refused it.
            bands = grouping(name).bands
        if not any(name in site.subgroups for site in sites.values()):
            yield Refusal(
                "settings",
                f"subgroups names '{name}', but no site's table has values in such a column, nor "
                "its images in such a DICOM tag. Check its spelling. Several go in a list: "
                """--set 'subgroups=["a", "b"]'.""",
            )
        elif listed and bands and listed.isdisjoint(bands):
            yield Refusal(
                "settings",
                f"privacy.subgroup_values lists no band of '{name}', so none would be scored. "
                f"Add {json.dumps(bands)[1:-1]} to it.",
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
    findings = TASKS[settings.task].has_findings
    what = "with one finding and as many without it" if findings else "in one class"
    for name, site in sites.items():
        if site.taught:
            continue
        advice = "accept that with --set min_class_size=1"
        if site.min_class_size > settings.min_class_size:
            advice = f"ask {name} to lower the site's own min_class_size"
        if findings and not site.classes and not settings.privacy.guarded:
            advice = "check its table, in which no case has any finding"
        yield Refusal(
            "size",
            f"Too few training patients at '{name}': a site needs at least {site.min_class_size} "
            f"{what}, or what it sends would describe single patients. "
            f"Add patients, leave the site out, or {advice}.",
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
