"""How often `fedsim monitor` raises an alarm, where nothing has changed and where the scanner has.

python benchmarks/monitoring.py FEDERATION [--on validation] [--seeds 0 1 2 3 4] [--model DIR]

For each seed, the sites' training images give what a model would know of their looks, so nothing
is trained. Months are drawn from each site's held-out images:

    any 30       30 at random
    patients     whole patients, until there are 30 images and 5 patients
    other mix    30, with each class's weight drawn from a flat Dirichlet
    one class    all of one class, if it has 5 patients
    all          all of them
    no ids       whole patients until there are 30 images, with their ids hidden
    new scanner  30 at random, held against the other sites alone
    new, no ids  the same, with their ids hidden

With --model, an export of a run on FEDERATION whose cache is at hand, it measures the test on
labels. Each site's test patients are halved: one half stands for the run's results, and the other
is the month. Under `spoilt`, half of the month's answers are drawn at random.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fedsim.heads.router import Router, RouterSettings
from fedsim.methods.resolving import resolve_settings
from fedsim.settings.sections import Settings
from fedsim.statistics import drift
from fedsim.statistics.familiarity import (
    choose_threshold,
    histogram,
    solve_familiarity,
    strangeness,
)
from fedsim.statistics.moments import measure
from fedsim.tasks.classification.counting import class_counts
from fedsim.tensors import Tensors
from sites.cache.folder import cache_folder
from sites.catalogue.case import SPLITS
from sites.catalogue.federation import read_federation
from sites.client.scoring import Scorer
from sites.client.site import shared_backbone
from sites.features.dataset import Dataset
from sites.features.frozen import FeatureCache
from sites.gate import admit_site, kept_by
from sites.inference.evaluate.evaluation import compared, unfamiliar_share
from sites.inference.trained import TrainedModel

MONTH, DRAWS, BATCH = 30, 200, 64
Alarms = dict[str, dict[str, list[bool]]]


class Images(NamedTuple):
    styles: NDArray[Any]
    labels: NDArray[Any]
    patients: NDArray[Any]

    def at(self, chosen: NDArray[Any]) -> "Images":
        """They stay in order of file name."""
        places = np.sort(np.arange(len(self.labels))[chosen])
        return Images(*(each[places] for each in self))

    def unnamed(self) -> "Images":
        return self._replace(patients=np.arange(len(self.labels)))


class Known(NamedTuple):
    solution: Tensors
    taught: list[int]
    threshold: float

    @classmethod
    def of(cls, sites: list[dict[str, Images]]) -> "Known":
        train, validation = (
            torch.from_numpy(np.concatenate([site[split].styles for site in sites]))
            for split in ("train", "validation")
        )
        sizes = torch.tensor([len(site["train"].styles) for site in sites])
        solution = solve_familiarity(measure(train, torch.repeat_interleave(sizes), len(sites)))
        threshold = choose_threshold([histogram(strangeness(solution, validation))]) or np.inf
        return cls(solution, [len({*site["train"].patients}) for site in sites], threshold)

    def alarm(self, month: Images) -> bool:
        flags = strangeness(self.solution, torch.from_numpy(month.styles)) > self.threshold
        bounds = unfamiliar_share(flags.tolist(), len({*month.patients})).interval
        named = all(str(name).startswith("id:") for name in month.patients)
        known = self.solution, self.taught
        shift = drift.measure_shift(*known, month.styles, month.patients, named=named)
        return shift.verdict == "changed" or bool(bounds and bounds[0] > drift.MOST_UNFAMILIAR)


def read_sites(folder: Path, settings: Settings) -> dict[str, dict[str, Images]]:
    backbone, cache = shared_backbone(settings, "auto"), cache_folder()
    router, sites = Router(RouterSettings(), backbone.shape), defaultdict[str, Any](dict)
    for spec in read_federation(folder).sites:
        manifest = admit_site(spec, settings, cache).manifest
        features = FeatureCache(cache / "features", spec.path, backbone, settings)
        data = Dataset(spec.path, manifest, features, settings)
        for split in SPLITS:
            cases = manifest.select(split)
            labels, patients = np.array([(case.label, case.patient) for case in cases]).T
            batches = data.cases(cases, sorted({*labels})).batches(BATCH)
            styles = torch.cat([router.style(frozen).cpu() for frozen, _ in batches])
            sites[spec.name][split] = Images(styles.numpy(), labels, patients)
    return sites


def months(held: Images, rng: np.random.Generator) -> Iterator[tuple[str, Images]]:
    size = min(MONTH, len(held.labels))
    classes, of_class, sizes = np.unique(held.labels, return_inverse=True, return_counts=True)

    def whole_patients(fewest: int) -> Images:
        names, counts = np.unique(held.patients, return_counts=True)
        order = rng.permutation(len(names))
        needed = max(fewest, 1 + int(np.searchsorted(counts[order].cumsum(), size)))
        return held.at(np.isin(held.patients, names[order[:needed]]))

    for _ in range(DRAWS):
        yield "any 30", held.at(rng.permutation(len(held.labels))[:size])
        yield "patients", whole_patients(drift.FEWEST_PATIENTS)
        weights = (rng.dirichlet(np.ones(len(classes))) / sizes)[of_class]
        yield "other mix", held.at(rng.choice(len(weights), size, False, weights / weights.sum()))
        yield "no ids", whole_patients(1).unnamed()
    yield from (("one class", held.at(held.labels == name)) for name in classes)
    yield "all", held


def looks(folder: Path, split: str, seed: int, alarms: Alarms) -> None:
    sites, rng = read_sites(folder, resolve_settings({"seed": seed})), np.random.default_rng(seed)
    known = Known.of([*sites.values()])
    for name, site in sites.items():
        held = site[split]
        for kind, month in months(held, rng):
            if len({*month.patients}) >= drift.FEWEST_PATIENTS:
                alarms[name][kind].append(known.alarm(month))
        if others := [sites[other] for other in sites if other != name]:
            without = Known.of(others)
            for _ in range(DRAWS):
                month = held.at(rng.permutation(len(held.labels))[:MONTH])
                enough = len({*month.patients}) >= drift.FEWEST_PATIENTS
                alarms[name]["new scanner"].append(enough and without.alarm(month))
                alarms[name]["new, no ids"].append(without.alarm(month.unnamed()))


@torch.no_grad()
def performance(folder: Path, model: TrainedModel, alarms: Alarms) -> None:
    cache, settings, rng = cache_folder(), model.settings, np.random.default_rng(0)
    classes = model.manifest.classes
    for spec in read_federation(folder).sites:
        if not (kept := kept_by(model.manifest.run, spec, cache)):
            raise SystemExit(f"{cache} has no list of the cases of {spec.name} in that run.")
        features = FeatureCache(cache / "features", spec.path, model.backbone, settings)
        data = Dataset(spec.path, kept.manifest, features, settings)
        scorer = Scorer(data, model.model, model.predictor, settings)
        answers = scorer.answers(kept.manifest.select("test"))
        tested = Images(answers.probabilities(), answers.labels, answers.patients)

        def scores(cases: Images) -> Any:
            counts = class_counts(cases.labels, cases.styles, classes, cases.patients, 0)
            own = model.task.scorer([counts])
            few = own.too_few() or {}
            return {k: v for k, v in own.details()["classes"].items() if v["n"] and k not in few}

        for _ in range(DRAWS):
            names = rng.permutation(np.unique(tested.patients))
            half = np.isin(tested.patients, names[::2])
            there, month = scores(tested.at(half)), tested.at(~half)
            spoilt = month.styles.copy()
            hit = rng.random(len(spoilt)) < 0.5
            spoilt[hit] = rng.random(spoilt[hit].shape)
            for kind, own in ("labels", month), ("spoilt", month._replace(styles=spoilt)):
                change = compared(model, there, {"classes": scores(own)})
                alarms[spec.name][kind].append(change["verdict"] == "worse")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--on", choices=["validation", "test"], default="test")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2, 3, 4])
    parser.add_argument("--model", type=Path)
    arguments = parser.parse_args()
    alarms: Alarms = defaultdict(lambda: defaultdict(list))
    for seed in arguments.seeds:
        looks(arguments.data, arguments.on, seed, alarms)
    if arguments.model:
        performance(arguments.data, TrainedModel.open(arguments.model, None, "auto"), alarms)
    kinds = list(dict.fromkeys(kind for site in alarms.values() for kind in site))
    print("alarms", *kinds, sep="\t")
    for name, site in alarms.items():
        print(name, *(f"{sum(site[kind])}/{len(site[kind])}" for kind in kinds), sep="\t")


if __name__ == "__main__":
    main()
