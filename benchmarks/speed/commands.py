"""Commands that only read, against importing torch."""

from collections.abc import Iterator
from functools import partial

from hospitals import write_federation
from pairs import Bench, Row, interleaved, python, ratios

import fedsim


def rows(bench: Bench) -> Iterator[Row]:
    workspace, data = bench.folder / "runs", write_federation(bench.folder / "data", 7)
    settings = {"train.epochs": 1, "backbone.name": str(bench.tiny)}
    fedsim.simulate(data, settings=settings, workspace=workspace, cache=bench.folder / "cache")
    commands = {"--help": (), "runs": ("--workspace", workspace)}
    commands["report"] = commands["runs"]
    works = {name: partial(python, "-m", "fedsim", name, *rest) for name, rest in commands.items()}
    seconds = interleaved(works | {"torch": partial(python, "-c", "import torch")})
    for name in commands:
        times = ratios(seconds[name], seconds["torch"])
        yield Row(f"`fedsim {name}`: time over that of `import torch`", times, at_most=1)
