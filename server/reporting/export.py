"""The model that a finished run ended with."""

import logging
from pathlib import Path
from typing import Any

from fedsim.errors import InputError, first_few, suggest
from fedsim.io.export import (
    Export,
    Files,
    ModelManifest,
    SiteData,
    Weights,
    main_scores,
    prevalence_at,
    taught_patients,
)
from fedsim.methods.registry import method_name, method_type, refuse_keeping
from fedsim.metrics.intervals import FEWEST_OF_A_CLASS
from fedsim.protocol import Description
from fedsim.tasks import TASKS
from fedsim.tensors import from_bytes, prefixed, section
from server.planning.plan import Plan
from server.reporting.model_card import model_card
from server.reporting.reports import build_report
from server.store import Journal, Workspace
from server.store.exports import Exported, note_export

_PREPROCESSING = ("image", "volume")
_ALONE = (
    "**This is the model of one site alone, out of a run in which each site had its own.** Of the "
    "results below, only that site's row describes it. It never answers with a class that the "
    "site did not teach."
)


def export_of(workspace: Workspace, run_id: str | None = None, alone: str | None = None) -> Export:
    """Of the run, by default the one that is offered. It holds no site's scatter matrix.

    If each site has a model of its own, `alone` says whose.
    """
    run = workspace.load_finished(run_id)
    plan, settings = Plan.of(run), run.settings
    refuse_keeping(settings["method"])
    _check_choice(settings, alone, list(plan.sites))
    report = build_report(workspace, run.id)
    screening = report["details"]["pooled"].get("screening")
    files, image = _taught_input(settings["image"], list(plan.sites.values()))
    site, scope = next(iter(plan.sites.values())), plan.scope(len(plan.stages))
    clip = site.software.clip
    leanings = report["stages"][-1]["leanings"]
    manifest = ModelManifest(
        version=run.version,
        run=run.id,
        classes=scope.classes,
        sites=scope.sites,
        groups=scope.groups,
        is_volume=site.is_volume,
        files=files,
        data={name: SiteData(content=s.content, data=s.data) for name, s in plan.sites.items()},
        prevalence={name: prevalence_at(plan.sites[name], scope.classes) for name in leanings},
        leanings=leanings,
        synthetic=report["synthetic"],
        privacy=report["privacy"],
        results=main_scores(report["stages"][-1]["pooled"] | report["details"]["pooled"]),
        site_results={name: _site_results(report, each) for name, each in plan.sites.items()},
        taught_patients={name: taught_patients(each) for name, each in plan.sites.items()},
        screening_threshold=screening and screening["threshold"],
        backbone=Weights(name=settings["backbone"]["name"], fingerprint=site.software.weights),
        clip=clip and Weights(name=settings["zero_shot"]["model"], fingerprint=clip.weights),
        method=site.software.method,
        preprocessing={"image": image, "volume": settings["volume"]},
        settings={name: value for name, value in settings.items() if name not in _PREPROCESSING},
    )
    export = Export(manifest, from_bytes(Journal(workspace, run.id).read("model")))
    return export if alone is None else _of_one_site(export, report, alone)


def write_export(
    workspace: Workspace, run_id: str | None, folder: Path, alone: str | None = None
) -> str:
    """Write the model with its card, and return the run's id."""
    export = export_of(workspace, run_id, alone)
    card = model_card(export, build_report(workspace, export.manifest.run))
    export.write(folder, card if alone is None else f"{_ALONE}\n\n{card}")
    own = export.manifest
    try:
        note_export(workspace, Exported(folder=folder.resolve(), run=own.run, sites=own.sites))
    except OSError as error:
        logging.getLogger(__name__).warning(
            "Cannot write to %s (%s), so an erasure will not name this export.",
            *(workspace.folder, error.strerror),
        )
    return own.run


def _check_choice(settings: dict[str, Any], alone: str | None, sites: list[str]) -> None:
    name, is_local = method_name(settings["method"]), settings["method"] == "local"
    if method_type(settings["method"], settings["task"]).told_site and not (is_local and alone):
        one = f"Give --site for one site's own: {first_few(sites)}."
        raise InputError(
            f"The method '{name}' is told which site each image comes from, so it has no one model "
            f"that gives the run's scores. {one if is_local else 'Choose a run of another method.'}"
        )
    if alone is not None and not is_local:
        raise InputError(f"The method '{name}' has one model for all sites. Leave out --site.")
    if alone is not None and alone not in sites:
        raise InputError(f"The run has no site '{alone}'. {suggest(alone, sites)}")


def _of_one_site(export: Export, report: dict[str, Any], site: str) -> Export:
    """Its own model out of a run of `local`, with its own scores."""
    own = export.manifest
    if site not in own.sites:
        raise InputError(f"The site '{site}' taught nothing in this run. Choose another.")
    place = own.sites.index(site)
    tensors = {name: each for name, each in export.tensors.items() if not name.startswith("alone.")}
    tensors |= prefixed("alone.0", section(f"alone.{place}", export.tensors))
    scores = report["stages"][-1]["sites"][site] | report["details"]["sites"][site]
    by_site = ("data", "prevalence", "leanings", "site_results", "taught_patients")
    kept = {key: {s: v for s, v in getattr(own, key).items() if s == site} for key in by_site}
    names = {"sites": [site], "groups": [own.groups[place]], "results": main_scores(scores)}
    if TASKS[report["task"]].has_findings:  # A probability of 0 would say that one is absent.
        places = tensors["alone.0.places"]
        names["classes"] = [own.classes[each] for each in places.tolist()]
        tensors["alone.0.places"] = places.new_tensor(range(len(places)))
    return Export(own.model_copy(update=kept | names), tensors)


def _site_results(report: dict[str, Any], site: Description) -> dict[str, Any]:
    """Of each class or structure that more than a few of its test cases have."""
    rows, scores = TASKS[report["task"]].rows, report["stages"][-1]["sites"][site.site]
    scores = scores | report["details"]["sites"][site.site]
    fewest = max(FEWEST_OF_A_CLASS, site.min_class_size)
    return {
        name: main_scores(each)
        for name, each in scores[rows.key].items()
        if min(each[rows.columns[0].key], scores["units"]) >= fewest
        and name not in (scores.get("too_few") or ())
    }


def _taught_input(
    image: dict[str, Any], sites: list[Description]
) -> tuple[Files | None, dict[str, Any]]:
    """The files, and the setting `image` under which every format is scaled as they were."""
    if image.get("version", 1) == 1:
        return None, image
    stated = {code for site in sites for code in site.modalities} - {"OT"}
    windowed, unscaled = any(s.windowed for s in sites), any(s.unscaled for s in sites)
    modality = image["modality"] and image["modality"].upper()
    # After CT and MR together, a file that does not say which it is stays in doubt.
    if not modality and windowed and not unscaled and stated <= {"CT"}:
        modality = "CT"
    elif not modality and not windowed and (unscaled or stated - {"CT"}):
        modality = "OT"
    files = Files(
        modalities=sorted({*stated, modality or "OT"} - {"OT"}),
        series={site.site: site.series for site in sites if site.modalities},
    )
    return files, image | {"modality": modality}
