"""Time fedsim against what a competent user would write. It needs Linux.

The ratios are printed as Markdown, and written to a JSON file as they come.
"""

import argparse
import json
import platform
import tempfile
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from pairs import Bench
from tiny import write_backbone

import fedsim
from fedsim.backbone import choose_device, find_checkpoint
from fedsim.cores import usable_cores
from fedsim.errors import InputError
from fedsim.settings.sections import PRESETS, BackboneSettings
from sites.cache.folder import cache_folder
from sites.demos.catalogue import demo_folder

PARTS = ("commands", "message", "training", "prediction", "whole-run", "hospitals", "images")


def main() -> None:
    parser = _parser()
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"--data names {arguments.data}, which is not a folder")
    try:
        device = choose_device(arguments.device)
        usual = (
            BackboneSettings().name if device.type == "cpu" else PRESETS["paper"]["backbone.name"]
        )
        find_checkpoint(backbone := arguments.backbone or usual)
    except InputError as error:
        parser.error(str(error))
    data = (arguments.data or demo_folder("lesions", cache_folder())).resolve()
    setting = _machine(device) | {"backbone": Path(backbone).name, "data": data.name}
    print(", ".join(f"{key} {value}" for key, value in setting.items()), end="\n\n")
    print("| Measure | Median | Range | Pairs | Target | Met |\n|---|---|---|---|---|---|")
    rows = []
    with nullcontext(arguments.keep) if arguments.keep else tempfile.TemporaryDirectory() as folder:
        tiny = write_backbone(Path(folder, "tiny").resolve())
        for part in arguments.parts or PARTS:
            own = Path(tempfile.mkdtemp(prefix=f"{part}-", dir=folder)).resolve()
            bench = Bench(own, data, arguments.repeats, str(device), backbone, tiny)
            for row in import_module(part.replace("-", "_")).rows(bench):
                print(row, flush=True)
                rows.append({"part": part} | row.record())
                text = json.dumps(setting | {"rows": rows}, indent=2)
                arguments.out.write_text(text, encoding="utf-8")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; or all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--backbone", help="a name or a folder; by default fedsim's own, and on a GPU ViT-B/16"
    )
    parser.add_argument("--data", type=Path, help="a federation; by default the demo")
    parser.add_argument("--repeats", type=int, default=1, help="of pairs that take minutes")
    parser.add_argument("--out", type=Path, default=Path("bench.json"))
    parser.add_argument("--keep", type=Path, help="a folder for the runs, which are then kept")
    return parser


def _machine(device: torch.device) -> dict[str, Any]:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return {
        "fedsim": fedsim.__version__,
        "torch": torch.__version__,
        "device": f"{device} ({card})",
        "cores": usable_cores(),
        "threads": torch.get_num_threads(),
    }


if __name__ == "__main__":
    main()
