"""A whole run from a cold cache against a carried LoRA, and where the run's time goes."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from unittest.mock import patch

import carried
from pairs import Bench, Row, ratios

import fedsim
import sites.client.site
from fedsim.backbone.vit import Backbone
from fedsim.methods.routed.classes import Routed
from server.embedded import Embedded
from sites.features.frozen import FeatureCache

# Whatever runs outside these is federation, storage and metrics. The innermost one counts.
_PARTS = {
    "training": (Routed, "train"),
    "the frozen pass": (Backbone, "encode"),
    "loading the backbone": (sites.client.site, "load_backbone"),
    "checking files": (Embedded, "_settle"),
    "decoding and caching": (FeatureCache, "_compute"),
}
_OVERHEAD = "federation, storage and metrics"


class _Profile:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._inside, self._since = [_OVERHEAD], time.perf_counter()

    def timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            self.charge()
            self._inside.append(part)
            try:
                return function(*arguments, **options)
            finally:
                self.charge()
                self._inside.pop()

        return call

    def charge(self) -> None:
        now = time.perf_counter()
        self.seconds[self._inside[-1]] += now - self._since
        self._since = now


def rows(bench: Bench) -> Iterator[Row]:
    profiles, theirs, accuracies, unthinned = [], [], [], []
    for seed in range(bench.repeats):
        report, profile = _ours(bench, seed, {})
        started = time.perf_counter()
        accuracy = carried.run(bench.data, report["order"], seed)
        theirs.append(time.perf_counter() - started)
        profiles.append(profile)
        unthinned.append(sum(_ours(bench, seed, {"train.patch_share": 1.0})[1].values()))
        accuracies.append(report["summary"]["final_balanced_accuracy"] - accuracy)
    ours = [sum(profile.values()) for profile in profiles]
    yield Row("A whole run: speed over a carried LoRA", ratios(theirs, ours), at_least=3)
    yield Row("The same: balanced accuracy, less the LoRA's", accuracies, at_least=0)
    yield Row("The same: speed if fedsim too trains on all patches", ratios(theirs, unthinned))
    yield Row("The whole run: seconds", ours)
    for part in profiles[0]:
        shares = ratios([profile[part] for profile in profiles], ours)
        yield Row(f"Share of {part}", shares, at_most=0.1 if part == _OVERHEAD else None)


def _ours(
    bench: Bench, seed: int, settings: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, float]]:
    folder, profile, predictor = Path(mkdtemp(dir=bench.folder)), _Profile(), Routed.predictor
    sites.client.site.release_backbone()
    with ExitStack() as patches:
        for part, (owner, name) in (_PARTS | {_OVERHEAD: (FeatureCache, "load")}).items():
            timed = profile.timed(part, getattr(owner, name))
            patches.enter_context(patch.object(owner, name, timed))
        patches.enter_context(
            patch.object(Routed, "predictor", lambda *a: profile.timed("predicting", predictor(*a)))
        )
        places: dict[str, Any] = {"workspace": folder / "runs", "cache": folder / "cache"}
        report = fedsim.simulate(bench.data, settings=settings, seed=seed, device="cpu", **places)
    profile.charge()
    return report, profile.seconds
