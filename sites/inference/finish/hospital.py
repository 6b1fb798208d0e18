"""The hospital that finishes a model, and the cases that it had in the model's run."""

import logging
from pathlib import Path
from typing import NamedTuple

from fedsim.admission import undeclared
from fedsim.errors import InputError, first_few, suggest
from fedsim.io.export import ModelManifest
from fedsim.io.paths import last_names
from fedsim.settings.sections import Settings
from sites.cache.folder import cache_folder
from sites.cases.history import History
from sites.catalogue.spec import SiteSpec
from sites.client.kit import FILE_NAME, Host, Kit
from sites.gate import Kept, admit_site, kept_by, revised
from sites.inference.evaluate.own_data import sites_in

_log = logging.getLogger("sites")


class Place(NamedTuple):
    """The options of `fedsim finish`."""

    data: Path
    site: str | None = None
    cache: Path | None = None
    backbone: Path | None = None
    device: str | None = None


def find_hospital(model: ModelManifest, place: Place) -> Host:
    folder, site = place.data.expanduser().resolve(), place.site
    if site and site not in model.sites:
        raise InputError(
            f"--site names '{site}', which did not teach this model. {suggest(site, model.sites)}"
        )
    if (folder / FILE_NAME).is_file():
        host: Host = _kit(folder, place)
        if site not in (None, host.site.name):
            raise InputError(f"{folder} is the kit of {host.site.name}. Leave out --site.")
    else:
        spec = _chosen(sites_in(folder, model.classes), folder, site)
        host = Host(site=spec, cache=place.cache, device=place.device or "auto")
    if host.site.name not in model.sites:
        advice = "Give the model of a run that it took part in."
        if not isinstance(host, Kit):
            advice = "If it is one of them, give its name with --site."
        raise InputError(
            f"This model was taught by {first_few(model.sites, 12)}, and not by "
            f"'{host.site.name}'. {advice}"
        )
    return host


def own_backbone(model: ModelManifest, host: Host) -> Path | None:
    """The folder in which a kit has the weights that the model names."""
    sources = host.models.items() if isinstance(host, Kit) else ()
    named = (
        Path(at) for name, at in sources if last_names(name) == last_names(model.backbone.name)
    )
    return next((path for path in named if path.is_absolute()), None)


def own_cases(model: ModelManifest, settings: Settings, host: Host) -> Kept:
    """With the run's split, so that no test patient has taught the shared model."""
    spec, cache = host.site, cache_folder(host.cache)
    if kept := kept_by(model.run, spec, cache):
        manifest = revised(kept, settings, trained=False, may_trim=True)
    else:
        _log.warning(
            "%s has no list of the cases of run %s, so all that %s lists today are split by that "
            "run's rule. If patient ids have changed since, give --cache the run's own.",
            *(cache, model.run, spec.name),
        )
        kept = admit_site(spec, settings, cache)
        manifest = kept.manifest
    known = [*model.classes, *settings.privacy.classes]
    if unknown := undeclared({case.label for case in manifest.cases}, known, settings):
        _log.warning(
            "The model's run does not say whether %s counts as %s, so that is not learnt.",
            *(first_few(unknown, 12), " or ".join(settings.positive)),
        )
        cases = [c for c in manifest.cases if c.split == "test" or c.label not in unknown]
        manifest = manifest.model_copy(update={"cases": cases})
    # At home there is one turn, whatever batches the cases came in.
    cases = [case for case in manifest.cases if case.file not in manifest.history.gone]
    return kept._replace(
        manifest=manifest.model_copy(update={"cases": cases, "history": History()})
    )


def _kit(folder: Path, place: Place) -> Kit:
    cache = place.cache and place.cache.expanduser().resolve()
    try:
        return Kit.open({"kit": folder, "cache": cache, "device": place.device})
    except InputError as error:
        if "--data" in str(error):
            error.add_note(f"Here --data is the kit, so give the path in {FILE_NAME}.")
        raise


def _chosen(specs: list[SiteSpec], folder: Path, site: str | None) -> SiteSpec:
    by_name = {spec.name: spec for spec in specs}
    if site in by_name:
        return by_name[site]
    if [spec.path for spec in specs] == [folder]:
        return specs[0].model_copy(update={"name": site or specs[0].name})
    if site:
        raise InputError(f"{folder} has no site '{site}'. {suggest(site, by_name)}")
    if specs[1:]:
        raise InputError(
            f"{folder} holds the sites {first_few(by_name, 12)}. Name the one that finishes the "
            "model with --site."
        )
    return specs[0]
