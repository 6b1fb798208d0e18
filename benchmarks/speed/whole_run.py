"""A whole run from a cold cache against a carried LoRA, with the tiny and the real backbone.

Both sides run in this process, after their imports, and each loads the backbone anew.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from tempfile import mkdtemp
from typing import Any, NamedTuple

import carried
from hospitals import write_federation
from pairs import Bench, Row, ratios, wait_for_device

import fedsim
from fedsim.methods.resolving import read_settings
from fedsim.methods.routed.classes import RoutedSettings
from sites.cases.state import RunState
from sites.catalogue.federation import read_federation

_TINY_REPEATS = 3


class _Rival(NamedTuple):
    name: str
    held: bool = True
    thinned: bool = True
    at_least: float | None = None


def rows(bench: Bench) -> Iterator[Row]:
    tiny = {"backbone.name": str(bench.tiny)}
    in_memory, loader = _Rival("PEFT"), _Rival("PEFT with a DataLoader", held=False)
    warm_up = write_federation(bench.folder / "warm-up", 2)
    list(_race(bench, warm_up, "", tiny, [in_memory], 1))
    rivals = [in_memory._replace(at_least=3), loader]
    yield from _race(bench, bench.data, "Tiny backbone", tiny, rivals, _TINY_REPEATS)
    rivals = [in_memory._replace(at_least=4), _Rival("PEFT on all patches", thinned=False)]
    if bench.on_gpu:
        rivals = [loader._replace(at_least=5), in_memory, rivals[1]]
    yield from _race(bench, bench.data, "Real backbone", bench.real, rivals, bench.repeats)


def _race(
    bench: Bench, data: Path, title: str, values: dict[str, Any], rivals: list[_Rival], repeats: int
) -> Iterator[Row]:
    seconds, accuracies = defaultdict(list), defaultdict(list)
    for seed in range(repeats):
        folder, started = Path(mkdtemp(dir=bench.folder)), time.perf_counter()
        places: dict[str, Any] = {"workspace": folder / "runs", "cache": folder / "cache"}
        report = fedsim.simulate(data, settings=values, seed=seed, device=bench.device, **places)
        seconds["fedsim"].append(time.perf_counter() - started)
        tested = report["stages"][-1]["sites"].values()
        accuracies["fedsim"].append(fmean(site["balanced_accuracy"] for site in tested))
        cases = _listed(data, places["cache"], report["run"])
        for rival in rivals:
            settings = read_settings(report["settings"])
            assert isinstance(settings, RoutedSettings)
            if not rival.thinned:
                train = settings.train.model_copy(update={"patch_share": 1.0})
                settings = settings.model_copy(update={"train": train})
            started = time.perf_counter()
            accuracy = carried.run(cases, report["order"], settings, bench.device, held=rival.held)
            wait_for_device()
            seconds[rival.name].append(time.perf_counter() - started)
            accuracies[rival.name].append(accuracy)
    for rival in rivals:
        speeds = ratios(seconds[rival.name], seconds["fedsim"])
        yield Row(f"{title}, a cold run: speed over {rival.name}", speeds, rival.at_least)
    for name in seconds:
        yield Row(f"{title}, {name}: seconds", seconds[name])
        yield Row(f"{title}, {name}: balanced accuracy within sites", accuracies[name])


def _listed(data: Path, cache: Path, run: str) -> carried.Listed:
    """With the splits of fedsim's run, which cost the baseline nothing."""
    return [
        (site.path / case.file, case.label, site.name, str(case.split))
        for site in read_federation(data).sites
        if (manifest := RunState(cache, run, site.name).manifest())
        for case in manifest.cases
    ]
