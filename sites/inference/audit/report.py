"""Audit the sites that were found, and say what came of it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedsim.errors import InputError, first_few
from fedsim.hosting.console import new_table, plain_console, print_whole
from fedsim.methods.own import own_method
from fedsim.methods.registry import build_method, method_name
from fedsim.privacy.guarantee import budget_text, guarantee
from fedsim.privacy.separation import ABOVE_CHANCE, FEWEST, LEAK, TOLERATED, TOO_FEW, ceiling
from fedsim.protocol import Holdings
from sites.cache.folder import in_use
from sites.catalogue.spec import SiteSpec
from sites.client.site import described, release_backbone, shared_backbone, shared_clip
from sites.features.dataset import Dataset
from sites.features.frozen import FeatureCache
from sites.inference.audit.finding import find_cases
from sites.inference.audit.scoring import audit_site
from sites.inference.audit.stored import Stored

_SOFTWARE = {
    "weights": ("backbone", "Give --backbone a folder with the run's weights."),
    "clip": ("CLIP model", "Give --clip the run's."),
    "method": ("method file", "Set FEDSIM_METHOD_FILE to the file as it was then."),
    "preprocessing": ("preprocessing", "Install the version of fedsim that made the run."),
}
_VERDICTS = {
    LEAK: f"what the server stored tells who was trained on, with an AUC above {TOLERATED}",
    ABOVE_CHANCE: f"a test does better than chance, but its true AUC may be {TOLERATED} or less",
    TOO_FEW: f"under {FEWEST} members or non-members could have shown only a gross leak",
}


def audit(
    stored: Stored,
    specs: Sequence[SiteSpec],
    cache: Path,
    device: str,
    working: Callable[[str], None],
) -> dict[str, Any]:
    """It asks no site for anything, and keeps nothing but features in the cache."""
    settings, features, sites = stored.settings, cache / "features", {}
    try:
        with in_use(cache):
            working("Loading the backbone")
            _check_software(stored, specs[0].name, device)
            backbone, clip = shared_backbone(settings, device), shared_clip(settings, device)
            method = build_method(settings, stored.sites[specs[0].name].software.shape)
            working("Checking the images")
            for spec, manifest, verified in find_cases(specs, stored, cache):
                working(f"Testing the patients of {spec.name}")
                frozen = FeatureCache(features, spec.path, backbone, settings)
                data = Dataset(spec.path, manifest, frozen, settings)
                own = audit_site(spec.name, data, stored, method, backbone, clip)
                sites[spec.name] = own | {"verified": verified}
    finally:
        release_backbone()
    epsilon, delta = settings.privacy.epsilon, settings.privacy.delta
    result = {
        "run": stored.run,
        "method": method_name(settings.method),
        "privacy": guarantee(settings.model_dump()),
        "ceiling": None if epsilon is None else ceiling(epsilon, delta),
        "sites": sites,
        "not_audited": [name for name in stored.sites if name not in sites],
    }
    return result | {"notes": _notes(result, is_own=bool(own_method(settings.method)))}


def print_audit(result: Mapping[str, Any]) -> None:
    console, sites = plain_console(), result["sites"]
    figures = ["AUC (95% interval)", "Hits at 1% false alarms"]
    summary = new_table(["Site", "Verdict"], ["Members", "Non-members", *figures, "Chance"])
    tests = new_table(["Site", "Test"], figures)
    for name, site in sites.items():
        sizes = str(site["members"]), str(site["non_members"])
        chance = "-" if site["chance"] is None else f"{site['chance']:.2f}"
        summary.add_row(name, site["verdict"], *sizes, *_cells(site), chance)
        for test, own in site["tests"].items():
            tests.add_row(name, test + " (strongest)" * (test == site["strongest"]), *_cells(own))
    console.print(
        f"Audit of run {result['run']} ({result['method']}). An AUC of 0.5 is guessing.\n"
    )
    for table in (summary, tests):
        print_whole(console, table)
        console.print()
    console.print("\n".join(result["notes"]))


def _check_software(stored: Stored, site: str, device: str) -> None:
    """With other features than the run's, every test would find nothing."""
    told = stored.sites[site]
    holdings = Holdings.model_validate(told.model_dump(exclude={"software", "libraries"}))
    here = described(holdings, stored.settings, device).software
    for field, (words, fix) in _SOFTWARE.items():
        if getattr(here, field) != getattr(told.software, field):
            raise InputError(f"Run {stored.run} had another {words} than the one here. {fix}")


def _notes(result: Mapping[str, Any], *, is_own: bool) -> list[str]:
    sites, privacy, most = result["sites"], result["privacy"], result["ceiling"]
    notes = [
        f"At {first_few(names, 12)}, {text}."
        for verdict, text in _VERDICTS.items()
        if (names := [name for name, site in sites.items() if site["verdict"] == verdict])
    ]
    if unverified := [name for name, site in sites.items() if not site["verified"]]:
        notes.append(
            f"It could not be verified that this is the run's data at {first_few(unverified, 12)}: "
            "a private run has no fingerprints, so the split was made again from its settings. "
            "Other data would show no leak. Give --cache the cache that the run used."
        )
    if absent := result["not_audited"]:
        notes.append(f"Not audited, as their data was not given: {first_few(absent, 12)}.")
    if is_own:
        notes.append(
            "Of your own method's statistics, only those that its summed_features names are tested."
        )
    promise = privacy["statement"]
    if most:
        promise = (
            f"What is proved is {budget_text(privacy['epsilon'], privacy['delta'])}: under it no "
            f"test can have a true AUC above {most['auc']:.2f}, or find more than "
            f"{most['hit_rate']:.0%} of the members at 1% false alarms."
        )
    return [
        *notes,
        "A site's AUC is that of its strongest test, and so a little high by chance. Its interval "
        "allows for that. With no leak at all, it would pass 'Chance' at most once in 40 audits.",
        "A low AUC is evidence, not proof: a stronger test may find more, and single patients may "
        f"stand out more than the average does. {promise}",
    ]


def _cells(figures: Mapping[str, Any]) -> list[str]:
    def cell(key: str, form: str) -> str:
        if figures[key] is None:
            return TOO_FEW
        low, high = figures["intervals"][key]
        return f"{figures[key]:{form}} ({low:{form}} to {high:{form}})"

    return [cell("auc", ".2f"), cell("hit_rate", ".0%")]
