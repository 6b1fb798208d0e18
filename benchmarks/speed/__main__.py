"""Time fedsim against what a competent user would write, and print the ratios as Markdown.

python benchmarks/speed [PART]... [--data FEDERATION] [--repeats N] [--keep DIR]

The parts are commands, message, training, hospitals and whole-run; by default all. It needs Linux.
"""

import argparse
import tempfile
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import torch
from pairs import Bench

from sites.cache.folder import cache_folder
from sites.demos.catalogue import demo_folder

PARTS = ("commands", "message", "training", "hospitals", "whole-run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--data", type=Path, help="for the whole run; by default the demo")
    parser.add_argument("--repeats", type=int, default=2, help="of pairs that take minutes")
    parser.add_argument("--keep", type=Path, help="a folder for the runs, which are then kept")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"--data names {arguments.data}, which is not a folder")
    data = arguments.data or demo_folder("lesions", cache_folder())
    print(f"torch {torch.__version__} on the CPU, {torch.get_num_threads()} thread(s)\n")
    print("| Measure | Median | Range | Pairs | Target | Met |\n|---|---|---|---|---|---|")
    with nullcontext(arguments.keep) if arguments.keep else tempfile.TemporaryDirectory() as folder:
        for part in arguments.parts or PARTS:
            bench = Bench(Path(folder, part).resolve(), data, arguments.repeats)
            bench.folder.mkdir(parents=True)
            for row in import_module(part.replace("-", "_")).rows(bench):
                print(row, flush=True)


if __name__ == "__main__":
    main()
