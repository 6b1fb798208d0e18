"""Final scores of one method on one federation, over seeds. It goes on where it stopped.

python benchmarks/accuracy.py FEDERATION --workspace DIR [--seeds 0 1 2] [--set KEY=VALUE]...

FEDERATION is a folder or the name of a demo.
"""

import argparse
import csv
import json
import random
from pathlib import Path
from statistics import fmean
from typing import Any

import fedsim
from fedsim.methods.resolving import resolve_settings
from fedsim.settings.files import parse_assignment
from server.reporting.reports import Report
from server.store.workspace import Workspace
from sites.cache.folder import cache_folder
from sites.catalogue.federation import read_federation
from sites.catalogue.survey import list_cases
from sites.demos.catalogue import demo_folder

VALIDATION = ("site_mean_balanced", "log_loss")
SCORES = (
    "site_mean_balanced",
    "site_mean_constant",
    "final_accuracy",
    "final_balanced_accuracy",
    "majority_accuracy",
    "majority_balanced_accuracy",
    "site_majority_accuracy",
    "forgetting",
    "router_accuracy",
)


def shuffle_labels(source: Path, target: Path) -> None:
    """Write tables for the same images and patients, with the labels dealt across all sites."""
    federation = read_federation(source)
    cases = {site.name: list_cases(site) for site in federation.sites}
    labels = [case.label for listed in cases.values() for case in listed]
    random.Random(0).shuffle(labels)
    for site in federation.sites:
        (target / site.name).mkdir(parents=True, exist_ok=True)
        with (target / site.name / "labels.csv").open("w", encoding="utf-8", newline="") as table:
            writer = csv.writer(table)
            writer.writerow(["file", "label", "patient_id", "acquired"])
            for case in cases[site.name]:
                writer.writerow(
                    [site.path / case.file, labels.pop(), case.patient_id, case.acquired]
                )
    order = f"order = {json.dumps(list(cases))}\n" if federation.ordered else ""
    (target / "federation.toml").write_text(order, encoding="utf-8")


def run_once(data: Path, workspace: Path, values: dict[str, Any]) -> Report:
    """Resume the run that has this data and these settings, or else start it."""
    store, federation = Workspace(workspace), read_federation(data)
    settings = resolve_settings(federation.settings | values).model_dump(mode="json")
    for run in map(store.load, store.run_ids()):
        if (run.options["data"], run.settings) == (str(data.resolve()), settings):
            return fedsim.simulate(workspace=workspace, resume=run.id)
    return fedsim.simulate(data, workspace=workspace, settings=values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--workspace", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", type=parse_assignment, action="append", default=[])
    parser.add_argument("--shuffle-labels", action="store_true")
    arguments = parser.parse_args()
    data = arguments.data
    if not data.is_dir():
        data = demo_folder(data.name, cache_folder())
    if arguments.shuffle_labels:
        source, data = data, arguments.workspace / f"{data.resolve().name}-shuffled"
        shuffle_labels(source, data)
    print("seed", *(f"validation_{key}" for key in VALIDATION), *SCORES, sep="\t")
    rows = []
    for seed in arguments.seeds:
        report = run_once(data, arguments.workspace, dict(arguments.set) | {"seed": seed})
        scores = [report["stages"][-1]["validation"][key] for key in VALIDATION]
        scores += [report["summary"][key] for key in SCORES]
        rows.append([float("nan") if score is None else score for score in scores])
        print(seed, *(f"{score:.3f}" for score in rows[-1]), sep="\t", flush=True)
    print("mean", *(f"{fmean(column):.3f}" for column in zip(*rows, strict=True)), sep="\t")


if __name__ == "__main__":
    main()
