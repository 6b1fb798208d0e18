"""Medical images and photographs in one federation: are they told apart, and do both survive?

python benchmarks/groups.py NATURAL MEDICAL... --workspace DIR [--seeds 0 1 2] [--set KEY=VALUE]...

Each argument is a federation. The photographs teach first, so every medical site can harm them.
Their final score is compared with that of prototypes on the frozen backbone, on the same split.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

from accuracy import run_once

from fedsim.settings.files import parse_assignment
from server.reporting.reports import Report
from sites.catalogue.federation import read_federation


def write_federation(groups: dict[str, list[Path]], target: Path) -> Path:
    lines = [
        f"[sites.{json.dumps(site.name)}]\npath = {json.dumps(str(site.path))}\ngroup = '{group}'\n"
        for group, folders in groups.items()
        for folder in folders
        for site in read_federation(folder).sites
    ]
    target.mkdir(parents=True, exist_ok=True)
    (target / "federation.toml").write_text("".join(lines), encoding="utf-8")
    return target


def photographs_right(report: Report) -> float:
    natural = [name for name, site in report["sites"].items() if site["group"] == "natural"]
    scores = [report["stages"][-1]["sites"][name] for name in natural]
    return float(sum(round(site["accuracy"] * site["n"]) for site in scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("natural", type=Path)
    parser.add_argument("medical", type=Path, nargs="+")
    parser.add_argument("--workspace", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", type=parse_assignment, action="append", default=[])
    arguments = parser.parse_args()
    workspace, natural = arguments.workspace, {"natural": [arguments.natural]}
    mixed = write_federation(natural | {"medical": arguments.medical}, workspace / "mixed")
    alone = write_federation(natural, workspace / "natural")
    print("seed", "routed to its group", "photographs right", "by frozen prototypes", sep="\t")
    rows = []
    for seed in arguments.seeds:
        common = {"seed": seed, "schedule": "listed"}
        report = run_once(mixed, workspace, common | {"router.by": "group"} | dict(arguments.set))
        frozen = run_once(alone, workspace, common | {"method": "simplecil"})
        routed = report["summary"]["group_router_accuracy"]
        rows.append([routed, photographs_right(report), photographs_right(frozen)])
        print(seed, *(f"{figure:.4g}" for figure in rows[-1]), sep="\t", flush=True)
    print("mean", *(f"{fmean(column):.4g}" for column in zip(*rows, strict=True)), sep="\t")


if __name__ == "__main__":
    main()
