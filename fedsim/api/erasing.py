"""Erase a patient: first at the site, and then from the model."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fedsim.api.arguments import Data, File, Json, beside_run, gather, maybe_path, open_workspace
from fedsim.api.results import Report
from fedsim.api.training import launch
from fedsim.errors import InputError, first_few, suggest
from fedsim.hosting.console import note

if TYPE_CHECKING:
    from server.planning.options import Options
    from server.runs.launch import Launcher
    from server.store import Workspace
    from server.store.tables import Run
    from sites.catalogue.spec import SiteSpec


def erase(
    run: str | None = None,
    *,
    data: "Data | None" = None,
    site: str | None = None,
    patient: str | int | None = None,
    device: str = "auto",
    workspace: File | None = None,
    cache: File | None = None,
    superlink: File | None = None,
    progress: bool = False,
) -> Json:
    """Remove a `patient` from their `site`'s cache and, as a new run, from all that was learnt.

    Without `patient` it carries out what hospitals have erased. It returns the report, and names
    on stderr all that may still hold the patient. If `data` is a hospital's kit, it erases only
    there, and returns the `site` and the `runs` that held the patient.
    """
    store = open_workspace(workspace)
    places = gather(data=beside_run(store, run, data, cache), cache=cache, superlink=superlink)
    return erased(
        run,
        site,
        None if patient is None else str(patient),
        places,
        maybe_path(workspace),
        lambda work: launch(work, store, device, progress),
        lambda _result: None,
    )


def erased(
    run_id: str | None,
    site: str | None,
    patient: str | None,
    places: "Options",
    workspace: Path | None,
    carry_out: Callable[[Callable[["Launcher"], str]], Json],
    show: Callable[[Json], None],
) -> Json:
    """`carry_out` makes a run and gives its report. Any other result goes to `show`."""
    from server.reporting.wording import command_line
    from server.runs import descent
    from sites.client.kit import FILE_NAME

    if places.data and (places.data / FILE_NAME).is_file():
        show(result := _at_a_hospital(places.data, places.cache, site, patient))
        return result
    store = open_workspace(workspace)
    run = store.load(store.find(run_id) if run_id else store.offered())
    sites = [] if patient is None else _in_a_simulation(store, run, places, site, patient)
    if store.status(run) != "finished":
        resume = command_line(store, "run", "--resume", run.id)
        note(f"Run {run.id} is unfinished. Resuming it redoes what the patient bore on: {resume}")
        show(result := Report.of(store, run.id))
    elif run.settings.get("privacy", {}).get("epsilon") is not None:
        note(
            f"No run is made. Run {run.id} has noise, so its guarantee bounds what its model "
            "holds of any one patient, and the others have no budget left to teach it again. To "
            "remove even that, withdraw the site."
        )
        show(result := Report.of(store, run.id))
    else:
        result = carry_out(partial(descent.erase, run.id, site, places))
        if result["run"] == run.id:
            note(f"\nRun {run.id} holds no patient whom a site has erased, so it stands.")
        run = store.load(result["run"])
    told = [row.name for row in run.sites if row.description.get("erased")]
    _name_holders(store, run, sites or told, places)
    return result


def _at_a_hospital(folder: Path, cache: Path | None, site: str | None, patient: str | None) -> Json:
    from sites.cache.folder import cache_folder
    from sites.client.kit import Kit

    kit = Kit.open({"kit": folder, "cache": cache and cache.expanduser().resolve()})
    if patient is None or site not in (None, kit.site.name):
        raise InputError(f"This is the kit of {kit.site.name}. Give --patient, and no other site.")
    runs = _erase_at([kit.site], patient, [cache_folder(kit.cache)], None)[kit.site.name]
    if runs:
        note(
            f"What the server stored of these runs still holds the patient: {', '.join(runs)}. "
            "Start the node again, and ask the server's operator to run 'fedsim erase', without "
            "telling whom it is about."
        )
    return {"site": kit.site.name, "runs": runs}


def _in_a_simulation(
    store: "Workspace", run: "Run", places: "Options", site: str | None, patient: str
) -> list[str]:
    """In every cache that the workspace's runs have used. Returns the patient's sites."""
    from server.embedded import Embedded
    from server.planning.options import Options
    from server.runs.holders import caches_of
    from sites.cache.folder import cache_path

    options = Options.model_validate(run.options).moved(places)
    if options.superlink:
        raise InputError(
            f"Run {run.id} is deployed, and a patient's id must not reach its server. At the "
            "hospital, run 'fedsim erase --data KIT --patient ID'. Then run 'fedsim erase' here."
        )
    federation = Embedded.open(options)
    specs = {spec.name: spec for spec in federation.sites}
    if site is None and len(specs) == 1:
        (site,) = specs
    if site not in specs:
        advice = suggest(site, specs) if site else f"Choose from: {first_few(specs, 12)}."
        raise InputError(f"Give --site the patient's site. {advice}")
    # The sites of one hospital share their patients.
    hospital = specs[site].hospital
    others = [s for s in specs.values() if hospital and s.hospital == hospital and s.name != site]
    used = {
        cache_path(cache)
        for spec in (specs[site], *others)
        for cache in caches_of(store, spec.name)
    }
    caches = list(dict.fromkeys([federation.cache, *sorted(filter(Path.is_dir, used))]))
    return [*_erase_at([specs[site], *others], patient, caches, run.id)]


def _erase_at(
    specs: "list[SiteSpec]", patient: str, caches: list[Path], run: str | None
) -> dict[str, list[str]]:
    """Returns, for each site that knew the patient, the runs whose lists of cases held them."""
    from sites.erasure.patients import erase_patient
    from sites.importers.frames.keeping import forget_rows

    runs = {}
    for spec in specs if patient.strip() else ():
        each = (erase_patient(spec, patient, cache, run) for cache in caches)
        if not (found := [*filter(None, each)]):
            continue
        runs[spec.name] = sorted({name for erased in found for name in erased.runs})
        images = max(erased.images for erased in found)
        note(f"{spec.name}: the cache now holds none of the patient's images ({images} erased).")
        if not any(erased.has_runs for erased in found):
            note(
                f"Warning: {caches[0]} knows no run of {spec.name}. If its runs had another "
                "cache, the patient is still in that. Erase them again, and name it with --cache."
            )
        if forget_rows(spec, files := found[0].files):
            note(
                f"Their rows are gone from the cache's tables of {spec.name}, and fedsim leaves "
                "them out from now on. Delete them from your own table"
                + (f", and the files: {first_few(files, 20)}." if files else ".")
            )
        elif files:
            note(
                f"{spec.path} still lists {first_few(files, 20)}. fedsim leaves them out from now "
                "on, but never writes there: delete the files and their rows."
            )
    if not runs:
        raise InputError(
            f"Neither the folder of {specs[0].name} nor the cache {caches[0]} knows a patient "
            f"'{patient}', so nothing was erased. Check the id, and --cache."
        )
    return runs


def _name_holders(store: "Workspace", run: "Run", sites: list[str], places: "Options") -> None:
    from fedsim.methods.registry import KEEPING
    from server.reporting.wording import command_line
    from server.runs.holders import holders_of

    runs, exports = holders_of(store, run, sites, places.cache)
    if runs:
        note("\nThese runs still hold the patient, as far as can be told. To remove them:")
    for holder in runs:
        note(f"  {command_line(store, 'runs', 'delete', holder)}")
    if keeping := [name for name in runs if store.load(name).settings["method"] in KEEPING]:
        note(
            "Warning: these runs' method keeps single cases. Until they are deleted, the cache may "
            f"still hold their copy of the patient's images or features: {', '.join(keeping)}."
        )
    if exports:
        note("These exports may hold the patient, and so may any copy of them. Replace them:")
    for folder in exports:
        note(f"  {folder}")
