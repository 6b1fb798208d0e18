"""A hospital's own list of which cases train, validate and test."""

from pathlib import Path
from typing import Any

from fedsim.errors import InputError, first_few, suggest
from fedsim.methods.resolving import overruled, resolve_settings
from sites.cache.folder import cache_folder
from sites.cases.manifest import Manifest
from sites.catalogue.federation import read_federation
from sites.catalogue.spec import SiteSpec
from sites.check.kits import kit_in
from sites.gate import LookCache, admit, examine, kept_by

COLUMNS = ("site", "file", "patient_id", "label", "split")


def split_rows(
    folder: Path,
    *,
    run: str | None,
    site: str | None,
    given: dict[str, Any],
    data: Path | None,
    cache: Path | None,
) -> list[tuple[str | None, ...]]:
    """Those of `run`, or else those that a run would have now."""
    if kit := kit_in(folder, data, cache):
        specs, values, cache = [kit.site], {} if run else kit.plan(), kit.cache
    else:
        federation = read_federation(folder)
        specs, values = federation.sites, federation.settings
    if site and site not in (names := [spec.name for spec in specs]):
        raise InputError(f"{folder} has no site '{site}'. {suggest(site, names)}")
    if run and given:
        raise InputError("A run has its own settings. Leave out --set or --run.")
    own = cache_folder(cache)
    manifests = (
        _of_run(run, specs, own) if run else _of_new_run(specs, overruled(values, given), own)
    )
    if site and site not in manifests:
        raise InputError(f"Run {run} did not have {site}, but {first_few(manifests)}.")
    return [
        (name, case.file, case.patient_id or None, case.label or None, case.split)
        for name, manifest in manifests.items()
        if site in (None, name)
        for case in manifest.cases
    ]


def _of_run(run: str, specs: list[SiteSpec], cache: Path) -> dict[str, Manifest]:
    known = sorted(path.name for path in cache.glob("runs/*"))
    found = [kept_by(run, spec, cache) for spec in specs] if run in known else []
    if not any(found):
        raise InputError(
            f"The cache {cache} holds no list of these sites' cases for a run '{run}'. Give the "
            "whole id, as 'fedsim runs' or 'fedsim site ledger' shows it, and the run's --cache."
        )
    return {kept.spec.name: kept.manifest for kept in found if kept}


def _of_new_run(specs: list[SiteSpec], values: dict[str, Any], cache: Path) -> dict[str, Manifest]:
    settings = resolve_settings(values)
    known = LookCache(cache, settings.image)
    admission = admit([examine(spec, settings, known) for spec in specs], settings, cache)
    for error in admission.errors().values():
        raise error
    admission.log_warnings()
    return admission.manifests
