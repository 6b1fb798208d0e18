"""`fedsim backbones`: rank candidates by `routed`'s shared head on their unadapted features.

The head is solved from the training cases and scored on the validation cases. No test case is
scored, and nothing is tuned: a choice among settings would flatter every candidate.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import NormalDist
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedsim.backbone import Cases, Frozen, choose_device, memory_errors
from fedsim.errors import FedsimError, InputError
from fedsim.heads.router import Router
from fedsim.heads.shared import Head
from fedsim.hosting.console import new_table, plain_console, print_whole
from fedsim.methods.resolving import changed, overruled, resolve_settings
from fedsim.methods.routed.answer import BySite
from fedsim.methods.routed.classes import RoutedSettings
from fedsim.settings.files import anchor_backbone
from fedsim.settings.sections import Settings
from fedsim.statistics.effects import effect_logits, log_priors, solve_effects
from fedsim.statistics.moments import Moments, measure, pool
from fedsim.tensors import moved
from fedsim.training.routing import solve_router
from sites.cache.folder import cache_folder, in_use
from sites.cases.manifest import Manifest
from sites.catalogue.case import Case
from sites.catalogue.federation import read_federation
from sites.client.site import release_backbone, shared_backbone
from sites.features.dataset import Dataset
from sites.features.frozen import FeatureCache
from sites.gate import LookCache, admit, examine

_ACTING = (
    *("seed", "split.", "min_class_size", "skip_bad_files", "image.", "volume."),
    *("backbone.top_blocks", "backbone.precision", "head.blocks", "router.block"),
)
_FIXED = {"method": Settings().method, "task": Settings().task}
_BY_SITE = {"head.enabled": True, "head.adapted": True, "head.version": 2}
_MEASURED_AT_ONCE = 256


class _Site(NamedTuple):
    name: str
    root: Path
    manifest: Manifest
    training: list[Case]
    validation: list[Case]


def rank_backbones(
    folder: Path,
    names: Sequence[str],
    given: Mapping[str, Any],
    preset: str,
    cache: Path | None,
    device: str,
    progress: Callable[[str], object] = str,
) -> dict[str, Any]:
    """The best comes first. A candidate that cannot be scored is listed under `failed`."""
    if idle := [key for key in given if not key.startswith(_ACTING)]:
        acting = ", ".join(f"{key}*" if key.endswith(".") else key for key in _ACTING)
        raise InputError(
            f"{', '.join(idle)} would do nothing here. Name the backbones as arguments, and --set "
            f"only: {acting}."
        )
    federation, cache = read_federation(folder), cache_folder(cache)
    values = overruled(federation.settings, {**given, **_FIXED}, preset)
    settings = changed(resolve_settings(values, preset), _BY_SITE)
    choose_device(device)
    with in_use(cache):
        examined = []
        for spec in federation.sites:
            progress(f"Checking the images of {spec.name}")
            examined.append(examine(spec, settings, LookCache(cache, settings.image)))
        admission = admit(examined, settings, cache)
        for error in admission.errors().values():
            raise error
        admission.log_warnings()
        roots = {spec.name: spec.path for spec in federation.sites}
        sites, classes = _sites(admission.manifests, roots, settings.min_class_size)

        hits, rows, failed = dict[str, Tensor](), {}, []
        for name in dict.fromkeys(names):
            progress(f"Scoring {name}")
            began = time.monotonic()
            try:
                own = changed(settings, anchor_backbone({"backbone.name": name}, Path()))
                with memory_errors():
                    hits[name] = _hits(sites, classes, own, cache, device)
                width = shared_backbone(own, device).shape.width
                rows[name] = {"width": width, "seconds": round(time.monotonic() - began, 1)}
            except Exception as error:  # Whatever it is, the other candidates are still wanted.
                cause = error if isinstance(error, FedsimError) else repr(error)
                failed.append({"name": name, "error": str(cause)})
            finally:
                release_backbone()
    cases = [(site.name, case) for site in sites for case in site.validation]
    return {
        "validation_cases": len(cases),
        "chance": _chance(cases),
        "ranking": [row | rows[row["name"]] for row in ranking(hits, cases)],
        "failed": failed,
    }


def ranking(hits: Mapping[str, Tensor], cases: Sequence[tuple[str, Case]]) -> list[dict[str, Any]]:
    """From whether each candidate got each case right. A case comes with its site.

    If two candidates are equally good, each patient's part of their gap could as well have the
    other sign, so the gap's variance is the sum of those parts' squares. The best was picked from
    all pairs, and the 95% margin allows for their number.
    """
    cells = Counter((site, case.label) for site, case in cases)
    classes = Counter(site for site, _ in cells)
    shares = [1 / (len(classes) * classes[site] * cells[site, case.label]) for site, case in cases]
    parts = {name: torch.tensor(shares, dtype=torch.float64) * own for name, own in hits.items()}
    order = sorted(parts, key=lambda name: -round(float(parts[name].sum()), 12))
    deviations = NormalDist().inv_cdf(1 - 0.025 / max(1, math.comb(len(order), 2)))
    rows = []
    for name in order:
        gaps = defaultdict[tuple[str, str], float](float)
        for (site, case), gap in zip(cases, (parts[order[0]] - parts[name]).tolist(), strict=True):
            gaps[site, case.patient] += gap
        behind, margin = max(0.0, sum(gaps.values())), deviations * math.hypot(*gaps.values())
        against = {"behind": behind, "margin": margin, "within_noise": behind <= margin}
        own = dict.fromkeys(against) if name == order[0] else against
        rows.append({"name": name, "site_mean_balanced": float(parts[name].sum())} | own)
    return rows


def print_ranking(result: dict[str, Any]) -> None:
    console, rows = plain_console(), result["ranking"]
    if rows:
        table = new_table(
            ["Backbone"], ["Balanced accuracy", "Behind the best", "Width", "Seconds"]
        )
        for row in rows:
            gap = ""
            if row["behind"] is not None:
                gap = f"{100 * row['behind']:.1f} ± {100 * row['margin']:.1f}"
            score, seconds = f"{row['site_mean_balanced']:.1%}", f"{row['seconds']:.0f}"
            table.add_row(row["name"], score, gap, str(row["width"]), seconds)
        print_whole(console, table)
        console.print(
            f"Within sites, on {result['validation_cases']} validation cases, before any adapter "
            f"is trained. One answer at each site would score {result['chance']:.1%}."
        )
    if close := [row["name"] for row in rows if row["within_noise"]]:
        console.print(f"Within noise of {rows[0]['name']}: {', '.join(close)}.")
    elif rows[1:]:
        console.print(f"{rows[0]['name']} leads by more than noise.")
    for each in result["failed"]:
        console.print(f"{each['name']} was not scored. {each['error']}")


def _chance(cases: Sequence[tuple[str, Case]]) -> float:
    classes = Counter(site for site, _ in {(site, case.label) for site, case in cases})
    return sum(1 / count for count in classes.values()) / len(classes)


def _sites(
    manifests: Mapping[str, Manifest], roots: Mapping[str, Path], floor: int
) -> tuple[list[_Site], list[str]]:
    taught = {name: manifest.taught(floor) for name, manifest in manifests.items()}
    classes = sorted({label for own in taught.values() for label in own})
    sites = [
        _Site(n, roots[n], own, own.select("train", taught[n]), own.select("validation", classes))
        for n, own in manifests.items()
    ]
    if len(classes) < 2:
        raise InputError(
            "Ranking needs two classes with enough training patients. 'fedsim check' counts them."
        )
    if not any(site.validation for site in sites):
        raise InputError("No site has validation cases to rank by. Raise split.validation.")
    return sites, classes


@torch.no_grad()
def _hits(
    sites: Sequence[_Site], classes: list[str], settings: Settings, cache: Path, device: str
) -> Tensor:
    """Whether the head is right about each validation case, without being told its site."""
    assert isinstance(settings, RoutedSettings)
    backbone = shared_backbone(settings, device)
    shape = backbone.shape_for(is_volume=sites[0].manifest.is_volume)
    head, router = Head(settings.head, shape), Router(settings.router, shape)
    teachers = [site for site in sites if site.training]

    def read(site: _Site, chosen: list[Case]) -> Cases:
        features = FeatureCache(cache / "features", site.root, backbone, settings)
        return Dataset(site.root, site.manifest, features, settings).cases(chosen, classes)

    styles, cells = [], dict[str, Moments]()
    for number, site in enumerate(teachers):
        own_styles: list[Moments] = []
        for frozen, labels in read(site, site.training).batches(_MEASURED_AT_ONCE):
            style = measure(router.style(frozen).cpu(), torch.zeros_like(labels), 1)
            own_styles = [pool([*own_styles, style])]
            for name, features in head.unadapted(frozen).items():
                groups = labels + number * len(classes)
                batch = measure(features.cpu(), groups, len(teachers) * len(classes))
                cells[name] = pool([cells[name], batch]) if name in cells else batch
        styles += own_styles

    usual = BySite(head, may_lean=False).candidates()[0]
    routing = solve_router(router, styles, [site.name for site in teachers], settings.seed)
    routing = moved(routing, backbone.device)
    solved = {
        name: moved(solve_effects(own, len(teachers), [usual["trust"]])[0], backbone.device)
        for name, own in cells.items()
    }
    counts = next(iter(cells.values())).counts.view(len(teachers), -1)
    priors = log_priors(counts).to(backbone.device)

    def judge(frozen: Frozen, labels: Tensor) -> Tensor:
        weights = router.route(routing, backbone, frozen).sites
        parts = head.unadapted(frozen).items()
        logits = torch.stack([effect_logits(solved[name], own, weights) for name, own in parts])
        return (usual["frozen_weight"] * logits.mean(0) + weights @ priors).argmax(1) == labels

    scored = (read(site, site.validation) for site in sites if site.validation)
    return torch.cat([each for cases in scored for each in cases.each(judge)]).cpu()
