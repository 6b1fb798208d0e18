"""Final scores of one method on one federation, over seeds. It goes on where it stopped.

python benchmarks/accuracy.py FEDERATION --workspace DIR [--seeds 0 1 2] [--shuffle-labels]
"""

import argparse
import csv
import json
import random
from pathlib import Path
from statistics import fmean

import fedsim
from server.reports import Report, list_runs
from server.store.workspace import Workspace
from sites.federation import read_federation
from sites.manifest import list_cases

SCORES = (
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


def run_once(data: Path, workspace: Path, method: str, seed: int) -> Report:
    wanted = (read_federation(data).name, method, seed)
    for run in list_runs(Workspace(workspace)):
        if (run["federation"], run["method"], run["seed"]) == wanted:
            return fedsim.simulate(workspace=workspace, resume=run["run"])
    return fedsim.simulate(data, workspace=workspace, method=method, seed=seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--workspace", type=Path, required=True)
    parser.add_argument("--method", default="routed")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--shuffle-labels", action="store_true")
    arguments = parser.parse_args()
    data = arguments.data
    if arguments.shuffle_labels:
        data = arguments.workspace / f"{data.resolve().name}-shuffled"
        shuffle_labels(arguments.data, data)
    print("seed", *SCORES, sep="\t")
    rows = []
    for seed in arguments.seeds:
        summary = run_once(data, arguments.workspace, arguments.method, seed)["summary"]
        rows.append([float("nan") if summary[key] is None else summary[key] for key in SCORES])
        print(seed, *(f"{score:.3f}" for score in rows[-1]), sep="\t", flush=True)
    print("mean", *(f"{fmean(column):.3f}" for column in zip(*rows, strict=True)), sep="\t")


if __name__ == "__main__":
    main()
