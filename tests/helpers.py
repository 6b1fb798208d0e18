"""Small federations, and ways to look at what a run made."""

import csv
import json
import os
import random
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from fedsim.methods.baselines import single
from fedsim.methods.resolving import acting
from fedsim.privacy import curator
from fedsim.tensors import from_bytes
from server.embedded import find_journal
from server.store.journal import Journal
from server.store.workspace import Workspace

ROOT = Path(__file__).parents[1]
SIDE = 16
EXACT = {"privacy.epsilon": "none", "privacy.exact_counts": True}
"""Makes a deployed run what a simulation is by default, if every kit was given to `loosen`."""
COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def shared(relative):
    """Reference data that lies beside the checkout. Without it a test skips, except in CI."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"the reference data {relative} is not beside the checkout")
    return path


def repeat_the_noise(patch):
    """From here on, a seeded stream stands in for the operating system's."""
    patch.setattr(curator, "os", SimpleNamespace(urandom=np.random.default_rng(0).bytes))
    patch.setattr(single, "randbits", random.Random(0).getrandbits)


def write_tiny_weights(folder):
    """A three-block ViT with random weights, as a weights folder in timm's format."""
    folder.mkdir(exist_ok=True)
    arguments = {"img_size": SIDE, "patch_size": 4, "embed_dim": 24, "depth": 3, "num_heads": 2}
    torch.manual_seed(0)
    vit = timm.create_model("vit_tiny_patch16_224", **arguments)
    for parameter in vit.blocks.parameters():
        if parameter.ndim == 2:
            torch.nn.init.normal_(parameter, std=0.15)
    save_file(vit.state_dict(), folder / "model.safetensors")
    config = {"architecture": "vit_tiny_patch16_224", "model_args": arguments}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def write_site(folder, counts, acquired="2020", border=0, **columns):
    """Noisy pictures whose colour is their class and whose top rows give the site away."""
    rng = np.random.default_rng(list(folder.name.encode()))
    (folder / "images").mkdir(parents=True)
    rows = []
    for label, count in counts.items():
        for index in range(count):
            pixels = rng.normal(COLOURS.get(label, 120), 30, (SIDE, SIDE, 3))
            pixels[:4] = rng.normal(border, 5, (4, SIDE, 3))
            file = f"images/{len(rows):03d}.png"
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / file)
            patient = f"{label}{index}"
            rows.append(
                {
                    "file": file,
                    "label": label,
                    "patient_id": patient,
                    "acquired": acquired,
                    **columns,
                }
            )
    write_table(folder / "labels.csv", rows)
    return rows


def write_federation(folder):
    """Three sites whose dates run against their names. Blue appears at the second."""
    write_site(folder / "north", {"red": 12, "green": 10}, "2015", border=0)
    write_site(folder / "east", {"green": 10, "blue": 10}, "2019-05", border=128)
    write_site(folder / "central", {"red": 10, "green": 10, "blue": 10}, "2022-01-31", border=255)
    return folder


def write_masked_site(folder, structures, acquired="2020", border=0, cases=20):
    """A square for each of `structures`, {colour: mask value}. Every fifth picture has none."""
    rng, rows = np.random.default_rng(list(folder.name.encode())), []
    folder.mkdir(parents=True)
    for index in range(cases):
        pixels, mask = rng.normal(border, 10, (32, 48, 3)), np.zeros((32, 48), np.uint8)
        for place, (colour, value) in enumerate(structures.items() if index % 5 else ()):
            top, left = rng.integers(0, 16), 24 * place + rng.integers(0, 6)
            area = np.s_[top : top + 16, left : left + 18]
            pixels[area], mask[area] = COLOURS[colour], value
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{index}.png")
        Image.fromarray(mask).save(folder / f"{index}_mask.png")
        rows.append({"file": f"{index}.png", "mask": f"{index}_mask.png", "acquired": acquired})
    write_table(folder / "labels.csv", rows)


def write_masked_federation(folder):
    """Two sites whose masks have other values. The second brings a new structure."""
    write_masked_site(folder / "north", {"red": 255}, "2015")
    write_masked_site(folder / "east", {"red": 1, "green": 2}, "2019", border=90)
    (folder / "federation.toml").write_text("[structures]\nred = [255, 1]\ngreen = 2\n")
    return folder


def artefact(workspace, run, name="model"):
    return from_bytes(find_journal(Workspace(workspace), run).read(name))


def outcome(report, workspace):
    """All that two equal runs must share, the model's every bit included."""
    model = Journal(Workspace(workspace), report["run"]).read("model")
    return {
        key: value for key, value in report.items() if key not in ("run", "created", "seconds")
    }, model


def alike(report, workspace):
    """Only a deployed site has a ledger, which also counts what it had to send twice."""
    sites = {name: site | {"sent": None} for name, site in report["sites"].items()}
    summary = report["summary"] | {"bytes_sent": None}
    return outcome(report | {"ledgers": None, "sites": sites, "summary": summary}, workspace)


def for_method(values, method, task=None):
    """Without those that the method would refuse."""
    accepted = acting({"method": method or "routed", "task": task or "classification"})
    return {key: value for key, value in values.items() if key in accepted}


def loosen(kit_table):
    kit_table["privacy"] = {"epsilon": "none", "exact_counts": True}


def set_flags(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
    return port


def start_python(*arguments, **options):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        **options,
    )
