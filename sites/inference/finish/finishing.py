"""Finish a model, and hold it against the shared one and against the hospital alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fedsim.backbone import memory_errors
from fedsim.errors import InputError, RunError
from fedsim.io.export import (
    Export,
    ModelManifest,
    SiteData,
    main_scores,
    prevalence_at,
    taught_patients,
)
from fedsim.methods.registry import build_method, method_name, private_type, running_type
from fedsim.methods.resolving import changed
from fedsim.methods.routed.home import WEIGHTS
from fedsim.methods.routed.private import PrivateRouted
from fedsim.metrics.intervals import Scores, unit_of
from fedsim.privacy.guarantee import guarantee
from fedsim.protocol import Description
from fedsim.settings.sections import Settings
from fedsim.tasks import TASKS
from sites.cache.folder import cache_folder, in_use
from sites.catalogue.studies.joining import each_once
from sites.client.site import release_backbone, shared_backbone
from sites.inference.evaluate.evaluation import stored_threshold
from sites.inference.finish.home import Calibrated, Home
from sites.inference.finish.hospital import Place, find_hospital, own_backbone, own_cases
from sites.inference.trained import backbone_name, check_backbone

FORMAT = 1
MODELS = ("shared", "alone", "finished")
_NO_NOISE = {"privacy.epsilon": None, "privacy.exact_counts": True}


class Finished(NamedTuple):
    export: Export
    result: Scores
    """docs/reference/models.md has its keys."""
    counts: dict[str, Any]
    """Of the hospital's test cases, under each of `MODELS`."""


def finish(shared: Export, place: Place, say: Callable[[str], object] = str) -> Finished:
    """`say` gets each step as it begins."""
    _check_finishable(shared)
    own, host = shared.manifest, find_hospital(shared.manifest, place)
    name = backbone_name(own, place.backbone or own_backbone(own, host))
    settings = changed(shared.settings, _NO_NOISE | {"backbone.name": name})
    try:
        with in_use(cache_folder(host.cache)), memory_errors():
            check_backbone(own, name, shared_backbone(settings, host.device))
            say(f"Checking the images of {host.site.name}")
            kept = own_cases(own, settings, host)
            with Home.opened(host, settings, kept) as home:
                tested = each_once(kept.manifest.select("test"))
                unnamed = sum(not case.patient_id for case in tested)
                return _finish(shared, settings, home, unnamed, say)
    except FloatingPointError as error:
        raise RunError(f"Training at {host.site.name} has diverged: {error}.") from error
    finally:
        release_backbone()


def _check_finishable(export: Export) -> None:
    if site := export.manifest.finished_at:
        raise InputError(
            f"This model was finished at {site} already. Give the shared one, which "
            "'fedsim export' wrote."
        )
    if not issubclass(running_type(export.settings), PrivateRouted):
        method = method_name(export.settings.method)
        noise = "without noise" if export.settings.privacy.epsilon is None else "with noise"
        raise InputError(
            "Only a model that the method 'routed' learnt with privacy.epsilon can be finished. "
            f"'{method}' learnt this one {noise}: use it as it is."
        )


def _finish(
    shared: Export, settings: Settings, home: Home, unnamed: int, say: Callable[[str], object]
) -> Finished:
    site, task = home.description, TASKS[settings.task]
    plain = build_method(settings, site.software.shape)
    private: Any = private_type(settings.method, settings.task)(settings, site.software.shape)
    alone = home.alone(say).model
    finished = home.finished(private, shared.model, alone)
    say("Testing")
    own = {"alone": (plain, alone), "finished": (private, finished.model)}
    thresholds = {"shared": stored_threshold(shared.manifest, settings)}
    thresholds |= {name: home.threshold(*pair) for name, pair in own.items()}
    counts = {"shared": home.counts(private, shared.model)}
    counts |= {name: home.counts(*pair) for name, pair in own.items()}

    tested = counts["finished"]
    one = "case" if settings.by_case else "image"
    unit = unit_of(tested.cases, unnamed, tested.patients).replace("image", one)
    scorers = {name: task.scorer([counts[name]], unit) for name in MODELS}
    scores = {
        name: scorer.overall() | scorer.details(thresholds[name])
        for name, scorer in scorers.items()
    }
    result = {
        "format": FORMAT,
        "site": site.site,
        "task": settings.task,
        "run": shared.manifest.run,
        "positive": list(settings.positive),
        "training_cases": site.training_cases,
        "taught": site.taught,
        "weight": WEIGHTS[finished.validation.candidate],
        "validation": finished.validation.scores,
        "split_by_image": site.without_patient_id > 0,
        "models": scores,
        "gains": {
            name: scorers["finished"].changes(scorers[name], paired=True) for name in MODELS[:2]
        },
    }
    unfamiliar = None
    if tested.cases and tested.unfamiliar is not None:
        unfamiliar = tested.unfamiliar / tested.cases
    more = {"unfamiliar": unfamiliar, "split_by_image": result["split_by_image"]}
    manifest = _manifest(shared.manifest, settings, site, finished, scores["finished"] | more)
    return Finished(Export(manifest, finished.model.tensors), result, counts)


def _manifest(
    shared: ModelManifest, settings: Settings, site: Description, own: Calibrated, scores: Scores
) -> ModelManifest:
    """Its settings have no epsilon, so that nothing which reads them can promise one."""
    classes, record = own.model.scope.classes, settings.model_dump(mode="json")
    leanings = {site.site: dict(zip(classes, own.leaning, strict=True))} if own.leaning else {}
    backbone = shared.backbone
    if "backbone.name" in shared.shortened:
        backbone = backbone.model_copy(update={"name": settings.backbone.name})
    stored = {
        "privacy": record["privacy"],
        "backbone": record["backbone"] | {"name": backbone.name},
    }
    return shared.model_copy(
        update={
            "finished_at": site.site,
            "privacy": guarantee(record),
            "classes": classes,
            "data": shared.data | {site.site: SiteData(content=site.content, data=site.data)},
            "prevalence": {name: prevalence_at(site, classes) for name in leanings},
            "leanings": leanings,
            "results": main_scores(scores),
            "site_results": {},
            "taught_patients": {site.site: taught_patients(site)},
            "screening_threshold": (scores.get("screening") or {}).get("threshold"),
            "backbone": backbone,
            "settings": shared.settings | stored,
            "shortened": [],
        }
    )
