"""The model that a finished run ended with."""

from pathlib import Path

from fedsim.errors import InputError
from fedsim.export import Export, ModelManifest, Weights
from fedsim.methods import method_type
from fedsim.tensors import from_bytes
from server.model_card import model_card
from server.plan import Plan
from server.reports import Report, build_report
from server.store.journal import Journal
from server.store.workspace import Workspace

_PREPROCESSING = ("image", "volume")
_SCORES = (
    *("n", "accuracy", "balanced_accuracy", "majority_accuracy", "sensitivity", "specificity"),
    *("dice", "false_alarm_rate", "unfamiliar"),
)


def export_of(workspace: Workspace, run_id: str | None = None) -> Export:
    """Of the run, by default the latest. It holds no site's scatter matrix."""
    run = workspace.load_finished(run_id)
    report = build_report(workspace, run.id)
    screening = report["details"]["pooled"].get("screening")
    plan, settings = Plan.of(run), run.settings
    site, scope = next(iter(plan.sites.values())), plan.scope(len(plan.stages))
    clip = site.software.clip
    manifest = ModelManifest(
        version=run.version,
        run=run.id,
        classes=scope.classes,
        sites=scope.sites,
        groups=scope.groups,
        is_volume=site.is_volume,
        synthetic=report["synthetic"],
        results=_results(report["stages"][-1]["pooled"] | report["details"]["pooled"]),
        screening_threshold=screening and screening["threshold"],
        backbone=Weights(name=settings["backbone"]["name"], fingerprint=site.software.weights),
        clip=clip and Weights(name=settings["zero_shot"]["model"], fingerprint=clip.weights),
        preprocessing={name: settings[name] for name in _PREPROCESSING},
        settings={name: value for name, value in settings.items() if name not in _PREPROCESSING},
    )
    return Export(manifest, from_bytes(Journal(workspace, run.id).read("model")))


def write_export(workspace: Workspace, run_id: str | None, folder: Path) -> str:
    """Write the model with its card, and return the run's id."""
    export = export_of(workspace, run_id)
    settings = export.settings
    if method_type(settings.method, settings.task).told_site:
        raise InputError(
            f"The method '{settings.method}' is told which site each image comes from, so an "
            "export would not give the run's scores. Export a run of another method."
        )
    export.write(folder, model_card(export, build_report(workspace, export.manifest.run)))
    return export.manifest.run


def _results(scores: Report) -> Report:
    """The main scores of a part of a report, and of each class or structure in it."""
    kept = {key: scores[key] for key in _SCORES if key in scores}
    kept["intervals"] = {key: each for key, each in scores["intervals"].items() if key in kept}
    for kind in {"classes", "structures"} & scores.keys():
        kept[kind] = {name: _results(each) for name, each in scores[kind].items()}
    return kept
