"""Take a whole federation through the gate of a run, and report all that it finds."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedsim.admission import idle_absence, refusals
from fedsim.errors import InputError
from fedsim.methods.resolving import given_keys, overruled, resolve_settings
from fedsim.protocol import Holdings
from fedsim.settings.files import flatten
from fedsim.settings.sections import Settings
from fedsim.tasks import task_for
from sites.cache.folder import cache_folder
from sites.cases.splits.memory import Barred
from sites.catalogue.federation import Federation, read_federation
from sites.catalogue.spec import FILE_NAME
from sites.check.cautions import check_sites
from sites.check.findings import Findings
from sites.check.kits import kit_in
from sites.check.privacy import check_privacy
from sites.check.shortcut import shortcuts, warning
from sites.client.kit import Kit
from sites.gate import Problem, admit, examine

# No backbone rules one of these out, so none is loaded or downloaded for them.
_OF_THE_DATA = (
    "task",
    "schedule",
    "seed",
    "split.",
    "positive",
    "negative",
    "subgroups",
    "by_case",
    "region.",
    "min_class_size",
    "skip_bad_files",
    "image.modality",
    "image.window",
    "privacy.",
)


def check_federation(
    folder: Path,
    progress: Callable[[str], object] = str,
    given: dict[str, Any] | None = None,
    cache: Path | None = None,
    data: Path | None = None,
    *,
    measure: bool = False,
) -> Findings:
    """Nothing in the data makes this raise. `progress` gets each site's name in turn.

    `given` are settings that overrule the federation's own. `folder` may be a kit, whose images
    are in `data` if not where it says. To `measure` the images is for the page.
    """
    try:
        kit = kit_in(folder, data, cache)
        federation = _of_kit(kit, given or {}) if kit else read_federation(folder)
    except InputError as error:
        return Findings(problems=[Problem("federation", str(error), stops=True)])
    if kit:
        own = cache_folder(kit.cache)
        return _check(federation, federation.settings, progress, own, kit, measure=measure)
    values = federation.settings | (given or {})
    with suppress(InputError):  # Resolving them says so again, among the other findings.
        values = overruled(federation.settings, given) if given else values
    cache = cache_folder(cache)
    findings = _check(federation, values, progress, cache, measure=measure)
    only_masks = all(any(p.kind == "task" for p in site.problems) for site in findings.sites)
    if only_masks and "task" not in values:
        task = task_for("mask").name
        findings = _check(federation, values | {"task": task}, progress, cache, measure=measure)
        findings.needs.append(f"--task {task}")
    for key in (key for key in given or () if key.startswith("absence.")):
        findings.problems.append(Problem("settings", idle_absence(key), stops=True))
    return findings


def _of_kit(kit: Kit, given: dict[str, Any]) -> Federation:
    """Its plan passes over the settings that do not act, and those that are `given` must."""
    plan = kit.model_copy(update={"settings": flatten(kit.settings) | given}).plan()
    site = kit.site
    return Federation(
        site.name, [site], ordered=True, synthetic=site.synthetic, settings=given | plan
    )


def _check(
    federation: Federation,
    values: dict[str, Any],
    progress: Callable[[str], object],
    cache: Path,
    kit: Kit | None = None,
    *,
    measure: bool,
) -> Findings:
    """A `kit` is one site among others that cannot be seen."""
    findings, settings, keys = Findings(name=federation.name), Settings(), set()
    try:
        if values:  # Resolving them loads the method, and torch with it.
            settings, keys = resolve_settings(values), given_keys(values)
    except InputError as error:
        where = f"{FILE_NAME}: " if values == federation.settings and not kit else ""
        findings.problems.append(Problem("settings", f"{where}{error}", stops=True))
    resolved, examined = not findings.problems, []
    if measure:
        from sites.check.page.measuring import Measuring

        findings.measured = Measuring(settings)
    for spec in federation.sites:
        progress(spec.name)
        erased = Barred(cache, spec.home).read()
        examined.append(examine(spec, settings, onlooker=findings.measured, barred=erased))
    admission = admit(examined, settings, cache, whole=not kit)
    findings.sites = check_sites(admission, settings)
    findings.shortcuts = shortcuts(admission.manifests)
    if text := warning(findings.shortcuts):
        findings.problems.append(Problem("shortcut", text))
    if settings.schedule == "chronological" and not federation.ordered and federation.sites[1:]:
        _check_dates(findings)

    sites = {site.spec.name: site for site in findings.sites}
    complete = not (findings.errors or kit)
    holdings, ordered = admission.exactly_dated(), federation.ordered
    for refusal in refusals(holdings, settings, ordered=ordered, given=keys, complete=complete):
        for problems in [sites[name].problems for name in refusal.sites] or [findings.problems]:
            problems.append(Problem(refusal.kind, refusal.text, stops=True))
    if holdings and not all(key.startswith(_OF_THE_DATA) for key in keys):
        findings.problems += _check_model(next(iter(holdings.values())), settings)
    if resolved:
        check_privacy(findings, admission, settings.privacy, kit, set(flatten(values)))
    return findings


def _check_dates(findings: Findings) -> None:
    for site in (site for site in findings.sites if site.cases and not site.joined):
        site.warn(
            "date",
            f"{site.spec.name} has no date, so a chronological run would be refused. Give "
            "order or joined in federation.toml, add an acquired column, or run with "
            "--schedule listed.",
        )
        findings.needs = ["--schedule listed"]


def _check_model(site: Holdings, settings: Settings) -> list[Problem]:
    from sites.client.site import described, release_backbone

    try:
        described(site, settings, "cpu")
    except InputError as error:
        return [Problem("settings", str(error), stops=True)]
    finally:
        release_backbone()
    return []
