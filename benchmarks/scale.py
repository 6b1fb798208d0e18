"""Time and peak memory of `fedsim check` and a one-epoch run, for one site of each size.

python benchmarks/scale.py 2500 25000 [--image-size 28]

It needs Linux, for the memory of a child process.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from sites.demos.writing import write_labels


def write_site(folder: Path, cases: int) -> None:
    """Distinct 224-pixel JPEG files of two classes, two for each patient."""
    rng, rows = np.random.default_rng(0), []
    folder.mkdir(parents=True)
    for index in range(cases):
        label = index // 2 % 2
        blobs = rng.integers(0, 200 + 55 * label, (14, 14, 3), dtype=np.uint8)
        Image.fromarray(blobs).resize((224, 224)).save(folder / f"{index}.jpg")
        rows.append({"file": f"{index}.jpg", "label": label, "patient_id": index // 2})
    write_labels(folder, rows)


def measure(*arguments: str) -> str:
    started = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "fedsim", *arguments], stdout=subprocess.DEVNULL
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"fedsim {arguments[0]} failed")
    wall, cpu = time.monotonic() - started, usage.ru_utime + usage.ru_stime
    return f"{wall:.0f} s ({cpu:.0f} s of CPU), {usage.ru_maxrss / 1024:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="+")
    parser.add_argument("--image-size", type=int, default=112)
    arguments = parser.parse_args()
    for cases in arguments.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            write_site(Path(scratch, "data", "site"), cases)
            check = measure("check", f"{scratch}/data")
            run = measure(
                *("run", "--data", f"{scratch}/data", "--set", "train.epochs=1"),
                *("--set", f"image.size={arguments.image_size}"),
                *("--workspace", f"{scratch}/runs", "--cache", f"{scratch}/cache"),
            )
        print(f"{cases} images: check {check}; run {run}", flush=True)


if __name__ == "__main__":
    main()
