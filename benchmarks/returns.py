"""What it costs a federation to get its data in batches, in accuracy and in time.

python benchmarks/returns.py accuracy DIR --scratch DIR [--seeds 0 1 2] [--validation]
python benchmarks/returns.py cost DIR --scratch DIR

DIR is a federation whose sites each have a labels.csv. It is only read. Further options, such as
--preset, go to each new run.
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from fedsim.fingerprints import derive_seed

Row = dict[str, str]
_BATCHES, _NEW_SHARE = 3, 0.1


def draw(row: Row, seed: int) -> float:
    """Between 0 and 1, and the same for all of a patient's images."""
    return derive_seed(seed, "batch", row["patient_id"] or row["file"]) / 2**60


def rewrite(data: Path, to: Path, edit: Callable[[Row], Row | None]) -> None:
    """The federation with edited tables, which name the images where they lie."""
    sites = sorted(table.parent for table in data.glob("*/labels.csv"))
    starts = {}
    for site in sites:
        with (site / "labels.csv").open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        starts[site.name] = min(row.get("acquired", "") for row in rows)
        (to / site.name).mkdir(parents=True, exist_ok=True)
        with (to / site.name / "labels.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(
                file, ["file", "label", "patient_id", "acquired"], extrasaction="ignore"
            )
            writer.writeheader()
            edited = filter(None, map(edit, rows))
            writer.writerows(row | {"file": str(site / row["file"])} for row in edited)
    if (own := data / "federation.toml").exists():
        shutil.copyfile(own, to / own.name)
    else:
        order = json.dumps(sorted(starts, key=starts.__getitem__))
        (to / own.name).write_text(f"order = {order}\n", encoding="utf-8")


def fedsim(*words: object) -> tuple[dict[str, Any], float]:
    """A command's report, and the seconds of processor time that it took from start to exit."""
    started, command = sum(os.times()[2:4]), [sys.executable, "-m", "fedsim", *map(str, words)]
    done = subprocess.run([*command, "--json"], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout), sum(os.times()[2:4]) - started


def accuracy(
    data: Path, scratch: Path, cache: Path, seeds: list[int], validation: bool, options: list[str]
) -> None:
    """Each site's patients are dealt into three years. A finished run is not repeated."""
    gaps = []
    for seed in seeds:

        def dated(row: Row, seed: int = seed) -> Row:
            return row | {"acquired": str(2021 + int(_BATCHES * draw(row, seed)))}

        rewrite(data, folder := scratch / f"seed-{seed}", dated)
        scores = []
        for name, more in {"at once": [], "in batches": ["--set", "schedule.period=year"]}.items():
            if not (kept := scratch / f"{name}-{seed}.json").exists():
                places = "--data", folder, "--workspace", scratch / "runs", "--cache", cache
                report, _ = fedsim("run", *places, "--seed", seed, *more, *options)
                kept.write_text(json.dumps(report), encoding="utf-8")
            report = json.loads(kept.read_bytes())
            last = report["stages"][-1]
            own = last["validation"] if validation else report["summary"]
            scores.append(100 * own["site_mean_balanced"])
            loss, adapters = last["validation"]["log_loss"], last["training"].get("adapters")
            print(f"seed {seed}, {name}: {scores[-1]:.1f}; validation loss {loss:.3f}; {adapters}")
        gaps.append(scores[1] - scores[0])
    print(f"In batches less at once, in points: {fmean(gaps):+.1f}")


def cost(data: Path, scratch: Path, options: list[str]) -> None:
    """Every site gains a tenth of its patients. The fresh run begins with an empty cache."""
    shutil.rmtree(scratch := scratch / "cost", ignore_errors=True)
    folder, places = scratch / "data", ("--workspace", scratch / "runs")
    rewrite(data, folder, lambda row: row if draw(row, 0) >= _NEW_SHARE else None)
    fedsim("run", "--data", folder, *places, "--cache", scratch / "cache", *options)
    rewrite(data, folder, lambda row: row)
    report, update = fedsim("update", *places)
    _, fresh = fedsim("run", "--data", folder, *places, "--cache", scratch / "empty", *options)
    print(json.dumps(report["change"]))
    print(f"Update {update:.0f} s; fresh run {fresh:.0f} s ({update / fresh:.0%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("what", choices=["accuracy", "cost"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--scratch", type=Path, required=True)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--validation", action="store_true", help="Show no test score.")
    given, options = parser.parse_known_args()
    data, scratch = given.data.resolve(), given.scratch.resolve()
    if given.what == "cost":
        cost(data, scratch, options)
    else:
        cache = given.cache or scratch / "cache"
        accuracy(data, scratch, cache, given.seeds, given.validation, options)


if __name__ == "__main__":
    main()
