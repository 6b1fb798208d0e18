"""`fedsim backbones`: rank candidates by `routed`'s shared head on their unadapted features.

The head is solved from the training cases and scored on the validation cases. No test case is
scored, and nothing is tuned: a choice among settings would flatter every candidate.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedsim.backbone import Cases, Frozen, choose_device, memory_errors
from fedsim.errors import FedsimError, InputError
from fedsim.heads.router import Router
from fedsim.heads.shared import Head, HeadSettings
from fedsim.hosting.console import new_table, plain_console, print_whole
from fedsim.methods.resolving import changed, overruled, resolve_settings
from fedsim.methods.routed.answer import BySite
from fedsim.methods.routed.classes import RoutedSettings
from fedsim.methods.routed.findings import RoutedFindingSettings
from fedsim.settings.files import anchor_backbone
from fedsim.settings.sections import Settings
from fedsim.statistics.effects import effect_logits, log_priors, solve_effects
from fedsim.statistics.moments import Moments, measure, pool
from fedsim.statistics.sides import solve_sides
from fedsim.tasks import DEFAULT_TASK, TASKS
from fedsim.tasks.findings.readout import sides_of
from fedsim.tensors import Tensors, moved
from fedsim.training.routing import solve_router
from sites.cache.folder import cache_folder, in_use
from sites.cases.manifest import Manifest
from sites.catalogue.case import Case
from sites.catalogue.federation import read_federation
from sites.catalogue.values.findings import as_label, states_in
from sites.client.site import release_backbone, shared_backbone
from sites.features.dataset import Dataset
from sites.features.frozen import FeatureCache
from sites.gate import LookCache, admit, examine

_ACTING = (
    *("task", "seed", "split.", "min_class_size", "skip_bad_files", "image.", "volume.", "region."),
    *("backbone.top_blocks", "backbone.precision", "head.blocks", "router.block"),
)
_BY_SITE = {"head.enabled": True, "head.adapted": True, "head.version": 2}
_MEASURED_AT_ONCE = 256


class _Site(NamedTuple):
    name: str
    root: Path
    manifest: Manifest
    taught: list[str]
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
    asked = resolve_settings(
        {"task": (federation.settings | {**given}).get("task", DEFAULT_TASK.name)}
    )
    task = TASKS[asked.task] if TASKS[asked.task].has_findings else DEFAULT_TASK
    fixed = {"method": Settings().method, "task": task.name}
    settings = resolve_settings(overruled(federation.settings, {**given, **fixed}, preset), preset)
    settings = settings if task.has_findings else changed(settings, _BY_SITE)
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
    cases = [(site.name, case) for site in sites for case in _scored(site, classes)]
    return {
        "validation_cases": sum(len(site.validation) for site in sites),
        "chance": 0.5 if task.has_findings else _chance(cases),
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
        _Site(
            n,
            roots[n],
            own,
            taught[n],
            own.select("train", taught[n]),
            own.select("validation", classes),
        )
        for n, own in manifests.items()
    ]
    if len(classes) < 1 + sites[0].manifest.has_one_class:
        raise InputError(
            "Ranking needs two classes with enough training patients. 'fedsim check' counts them."
        )
    sites = [s._replace(validation=s.validation if _scored(s, classes) else []) for s in sites]
    if not any(site.validation for site in sites):
        raise InputError("No site has validation cases to rank by. Raise split.validation.")
    return sites, classes


def _scored(site: _Site, classes: list[str]) -> list[Case]:
    """With findings, a case comes once for each that counts, with that side as its label."""
    if site.manifest.has_one_class:
        return site.validation
    states = [states_in(case.label) for case in site.validation]
    two_sided = [n for n in classes if {own.get(n) for own in states} >= {False, True}]
    return [
        replace(case, label=as_label({name: own[name]}))
        for case, own in zip(site.validation, states, strict=True)
        for name in two_sided
        if name in own
    ]


@torch.no_grad()
def _hits(
    sites: Sequence[_Site], classes: list[str], settings: Settings, cache: Path, device: str
) -> Tensor:
    """Whether the head is right about each of `_scored`, without being told its site."""
    assert isinstance(settings, RoutedSettings | RoutedFindingSettings)
    backbone, several = shared_backbone(settings, device), sites[0].manifest.has_findings
    shape = backbone.shape_for(is_volume=sites[0].manifest.is_volume)
    blocks = (
        settings.head
        if isinstance(settings, RoutedSettings)
        else HeadSettings(blocks=settings.head.blocks)
    )
    head, router = Head(blocks, shape), Router(settings.router, shape)
    teachers = [site for site in sites if site.training]
    width = 1 if several else len(classes)

    def read(site: _Site, chosen: list[Case]) -> Cases:
        features = FeatureCache(cache / "features", site.root, backbone, settings)
        return Dataset(site.root, site.manifest, features, settings).cases(chosen, classes)

    styles, cells = [], dict[str, Moments]()
    sizes, sums = torch.zeros(len(teachers), len(classes), 2), dict[str, Tensor]()
    for number, site in enumerate(teachers):
        own_styles: list[Moments] = []
        taught = torch.tensor([name in site.taught for name in classes])[:, None]
        for frozen, labels in read(site, site.training).batches(_MEASURED_AT_ONCE):
            labels, alike = labels.cpu(), torch.zeros(len(labels), dtype=torch.long)
            own_styles = [pool([*own_styles, measure(router.style(frozen).cpu(), alike, 1)])]
            groups = (alike if several else labels) + number * width
            parts = moved(head.unadapted(frozen), torch.device("cpu"))
            for name, features in parts.items():
                batch = measure(features, groups, len(teachers) * width)
                cells[name] = pool([cells[name], batch]) if name in cells else batch
            if several:
                sides = sides_of(labels) * taught
                sizes[number] += sides.sum(0)
                for name, features in parts.items():
                    total = sums.setdefault(name, torch.zeros(*sizes.shape, features.shape[1]))
                    total[number] += torch.einsum("nks,nf->ksf", sides, features)
        styles += own_styles

    usual = BySite(head, may_lean=False).candidates()[0]
    routing = solve_router(router, styles, [site.name for site in teachers], settings.seed)
    routing = moved(routing, backbone.device)

    def solve(name: str) -> Tensors:
        if not several:
            return solve_effects(cells[name], len(teachers), [usual["trust"]])[0]
        means = sums[name] / sizes.clamp(min=1)[..., None]
        return solve_sides(cells[name], sizes, means, [usual["trust"]])[0]

    solved = {name: moved(solve(name), backbone.device) for name in cells}
    counts = next(iter(cells.values())).counts.view(len(teachers), -1)
    priors = log_priors(counts).to(backbone.device)

    def judge(frozen: Frozen, labels: Tensor) -> Tensor:
        weights = router.route(routing, backbone, frozen).sites
        parts = head.unadapted(frozen).items()
        logits = torch.stack([effect_logits(solved[name], own, weights) for name, own in parts])
        if several:
            return (logits.mean(0) >= 0) == (labels == 1)
        return (usual["frozen_weight"] * logits.mean(0) + weights @ priors).argmax(1) == labels

    def at(site: _Site) -> Tensor:
        right = torch.cat([*read(site, site.validation).each(judge)]).cpu()
        if not several:
            return right
        rows = {case.file: row for row, case in enumerate(site.validation)}
        asked = ((c.file, name) for c in _scored(site, classes) for name in states_in(c.label))
        return torch.stack([right[rows[file], classes.index(name)] for file, name in asked])

    return torch.cat([at(site) for site in sites if site.validation])
