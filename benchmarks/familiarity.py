"""The share of images that a federation's model flags as unfamiliar, for several splits.

python benchmarks/familiarity.py FEDERATION [OTHER]... [--seeds 0 1 2 3 4]

It scores the federation's own test images, every image of each OTHER federation, and every image
of each site under a model of the remaining sites. The flag reads only frozen features, so nothing
is trained.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from fedsim.backbone.cases import Cases
from fedsim.heads.router import Router, RouterSettings
from fedsim.settings.sections import Settings
from fedsim.statistics.familiarity import choose_threshold, histogram
from fedsim.statistics.moments import from_reply
from fedsim.tensors import moved
from fedsim.training.routing import solve_router
from sites.cache.folder import cache_folder
from sites.catalogue.federation import read_federation
from sites.client.site import shared_backbone
from sites.features.dataset import Dataset
from sites.features.frozen import FeatureCache
from sites.gate import admit_site

Splits = dict[str, Cases]

BATCH = 64


def read_sites(folder: Path, settings: Settings) -> dict[str, Splits]:
    backbone, cache, sites = shared_backbone(settings, "auto"), cache_folder() / "features", {}
    for spec in read_federation(folder).sites:
        features = FeatureCache(cache, spec.path, backbone, settings)
        manifest = admit_site(spec, settings, cache.parent).manifest
        data = Dataset(spec.path, manifest, features, settings)
        classes = manifest.taught(settings.min_class_size)
        labels = sorted({case.label for case in manifest.cases})
        sites[spec.name] = {
            "train": data.cases(manifest.select("train", classes), labels),
            "validation": data.cases(manifest.select("validation", classes), labels),
            "test": data.cases(manifest.select("test"), labels),
            "all": data.cases(manifest.cases, labels),
        }
    return sites


def flagger(sites: dict[str, Splits], settings: Settings) -> Callable[[list[Cases]], float]:
    backbone = shared_backbone(settings, "auto")
    router = Router(RouterSettings(), backbone.shape)
    trained = [site["train"] for site in sites.values()]
    moments = [from_reply(router.measure(cases, BATCH), [len(cases)]) for cases in trained]
    tensors = moved(solve_router(router, moments, list(sites), settings.seed), backbone.device)

    def strangeness(parts: list[Cases]) -> Tensor:
        batches = (frozen for cases in parts for frozen, _ in cases.batches(BATCH))
        return torch.cat([router.route(tensors, backbone, each).strangeness for each in batches])

    validation = strangeness([site["validation"] for site in sites.values()])
    threshold = choose_threshold([histogram(validation)]) or torch.inf
    return lambda parts: float((strangeness(parts) > threshold).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("others", type=Path, nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    arguments = parser.parse_args()
    others = {
        folder.name: [site["all"] for site in read_sites(folder, Settings()).values()]
        for folder in arguments.others
    }
    shares: dict[str, list[float]] = {}
    for seed in arguments.seeds:
        settings = Settings(seed=seed)
        sites = read_sites(arguments.data, settings)
        flagged = flagger(sites, settings)
        scored = {"own test images": [site["test"] for site in sites.values()]} | others
        found = {name: flagged(parts) for name, parts in scored.items()}
        for name, site in sites.items() if len(sites) > 1 else ():
            rest = {other: sites[other] for other in sites if other != name}
            found[f"{name}, left out"] = flagger(rest, settings)([site["all"]])
        for name, share in found.items():
            shares.setdefault(name, []).append(share)
    print("images", *(f"seed {seed}" for seed in arguments.seeds), "mean", sep="\t")
    for name, row in shares.items():
        print(name, *(f"{share:.3f}" for share in (*row, fmean(row))), sep="\t")


if __name__ == "__main__":
    main()
