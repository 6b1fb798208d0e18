"""What a private model is worth to each hospital: shared, alone and finished. It resumes.

python benchmarks/privacy.py FEDERATION --workspace DIR [--cache DIR] [--folds 5] [--set KEY=VALUE]

Every case is tested in one fold, and counted exactly. The score is found within each site, over all
its folds together. Each fold has noise of its own, which cannot be seeded.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import fedsim
from fedsim.hosting.console import new_table, note, plain_console, print_whole
from fedsim.io.files import write_atomically
from fedsim.methods.resolving import resolve_settings
from fedsim.metrics.changes import over_sites
from fedsim.metrics.intervals import Estimate, mean_of
from fedsim.metrics.shares import Shares
from fedsim.settings.files import flatten, parse_assignment
from fedsim.settings.sections import DEFAULT_EPSILON
from fedsim.tasks import TASKS, Task
from server.reporting.export import export_of
from server.store.workspace import Workspace
from sites.catalogue.federation import read_federation
from sites.inference.finish.finishing import MODELS, finish
from sites.inference.finish.hospital import Place

Counts = dict[str, dict[str, list[Any]]]
"""Site -> model -> its test counts in each fold."""


def run_once(data: Path, workspace: Path, cache: Path | None, values: dict[str, Any]) -> str:
    """Resume the run that has this data and these settings, or else start it. Gives its id."""
    store = Workspace(workspace)
    wanted = resolve_settings(read_federation(data).settings | values).model_dump(mode="json")
    wanted = {key: value for key, value in flatten(wanted).items() if key != "privacy.classes"}
    for run in map(store.load, store.run_ids()):
        same = wanted.items() <= flatten(run.settings).items()
        if same and run.options["data"] == str(data.resolve()):
            return str(fedsim.simulate(workspace=workspace, resume=run.id)["run"])
    return str(fedsim.simulate(data, workspace=workspace, cache=cache, settings=values)["run"])


def measure(arguments: argparse.Namespace) -> tuple[Task, Counts]:
    counts: Counts = defaultdict(lambda: defaultdict(list))
    values = {"privacy.epsilon": DEFAULT_EPSILON, "split.folds": arguments.folds}
    for fold in range(1, arguments.folds + 1):
        given = values | dict(arguments.set) | {"split.fold": fold}
        run = run_once(arguments.data, arguments.workspace, arguments.cache, given)
        shared = export_of(Workspace(arguments.workspace), run)
        task = TASKS[shared.settings.task]
        for number, site in enumerate(shared.manifest.sites):
            file = arguments.workspace / "finished" / f"{run}-{number}.json"
            if not file.exists():
                own = finish(shared, Place(arguments.data, site, arguments.cache))
                record = {name: each.model_dump(mode="json") for name, each in own.counts.items()}
                record |= {"site": site, "weight": own.result["weight"]}
                write_atomically(file, json.dumps(record).encode())
            record = json.loads(file.read_bytes())
            note(f"Fold {fold}, {site}: the others have the weight {record['weight']:g}.")
            for name in MODELS:
                counts[site][name].append(task.tested.model_validate(record[name]))
    return task, counts


def row(title: str, sites: list[dict[str, Shares]]) -> list[str]:
    scores = [mean_of([site[name].mean() for site in sites]) for name in MODELS]
    gains = [
        over_sites([(site[name], site["finished"]) for site in sites], paired=True)
        for name in ("alone", "shared")
    ]
    return [
        title,
        *(points(score) for score in scores),
        *(points(Estimate(gain["difference"], gain["interval"]), "+") for gain in gains),
    ]


def points(estimate: Estimate, sign: str = "") -> str:
    if estimate.value is None:
        return "-"
    value, *bounds = (f"{100 * x:{sign}z.1f}" for x in (estimate.value, *(estimate.interval or ())))
    return f"{value} ({' to '.join(bounds)})" if bounds else value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--workspace", type=Path, required=True)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--set", type=parse_assignment, action="append", default=[])
    task, counts = measure(parser.parse_args())
    sites = {
        site: {name: task.scorer(folds).counted() for name, folds in models.items()}
        for site, models in counts.items()
    }
    rows = [*(row(site, [own]) for site, own in sites.items()), row("Mean", [*sites.values()])]
    titles = [*map(str.capitalize, MODELS), "Finished - alone", "Finished - shared"]
    console = plain_console()
    console.print(f"{task.metrics[task.headline].title} in %, with 95% intervals; gains are paired")
    print_whole(console, new_table(["Site"], titles, rows))


if __name__ == "__main__":
    main()
