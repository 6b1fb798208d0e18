"""A federation as a Docker Compose project on one machine: a real deployment in containers."""

import os
import shutil
from pathlib import Path
from typing import Any

import fedsim
from fedsim.errors import InputError
from fedsim.fingerprints import fingerprint
from fedsim.hosting.sources import model_path, named_models
from server.deploy.setup.compose_files import SIGNATURE, Mounts, Project
from server.deploy.setup.plan import Plan, slug
from server.planning.options import Options

PLAN = "plan.json"

_PACKAGES = ("dashboard", "fedsim", "server", "sites")
_BUILD_FILES = ("Dockerfile", "README.md", "constraints.txt", "pyproject.toml")


def write_project(options: Options, folder: Path) -> Plan:
    """The compose files, the plan, and the code to build the image from."""
    folder = folder.expanduser().resolve()
    if folder.is_file() or (any(folder.glob("*")) and not _is_project(folder)):
        raise InputError(f"{folder} is a file, or holds other files. Name a new folder with --to.")
    plan = Plan.of_federation(options, contained=True)
    specs, hospitals = {}, {}
    for site, name in plan.slugs().items():
        specs[site], hospitals[f"hospital-{name}"] = _contained_site(plan, site)
    settings, models, model_mounts = _contained_models(plan)
    inputs = _stamp([model_mounts, *hospitals.values()])
    contained = {"specs": specs, "settings": settings, "models": models, "inputs": inputs}
    written = plan.model_copy(update=contained).model_dump_json(indent=2)
    project = Project(
        # Volumes go by this name, and two federations must never share theirs.
        name=f"fedsim-{slug(plan.roster.name)}-{fingerprint(str(folder))[:6]}",
        context="./image",
        source=f"/{PLAN}",
        revision=fingerprint(written)[:16],
        prepared={f"/{PLAN}": folder / PLAN},
        hospitals=hospitals,
        models=model_mounts,
        user={"UID": os.getuid(), "GID": os.getgid()} if os.name != "nt" and os.getuid() else {},
    )
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in {PLAN: written, **project.files()}.items():
        (folder / name).write_text(text, encoding="utf-8")
    _copy_code(folder / "image")
    return plan


def _is_project(folder: Path) -> bool:
    """Whether we wrote it, and so may write over it."""
    main = folder / "compose.yaml"
    ours = main.is_file() and main.read_bytes().startswith(SIGNATURE.encode())
    return ours and (folder / PLAN).is_file()


def _stamp(mounted: list[Mounts]) -> str:
    paths = (path for mounts in mounted for path in mounts.values())
    files = (file for path in paths for file in [path, *sorted(path.rglob("*"))])
    states = {file: file.stat() for file in files if file.is_file()}
    stamps = (f"{file!r} {state.st_size} {state.st_mtime_ns}" for file, state in states.items())
    return fingerprint(fedsim.__version__, *stamps)


def _contained_site(plan: Plan, site: str) -> tuple[dict[str, Any], dict[str, Path]]:
    """Its spec as its container sees it, and what must be mounted for that."""
    data = Path(plan.specs[site]["path"])
    target = f"/data/{data.name}"  # A table may name files by a path through that folder.
    spec, mounts = plan.specs[site] | {"path": target}, {target: data}
    if "table" in spec:
        table = (data / spec["table"]).resolve()
        if table.is_relative_to(data):
            spec["table"] = table.relative_to(data).as_posix()
        else:
            spec["table"] = f"/table/{table.name}"
            mounts[spec["table"]] = table
    return spec, mounts


def _contained_models(plan: Plan) -> tuple[dict[str, Any], dict[str, str], dict[str, Path]]:
    """The settings and the models with each path moved into the containers, and the mounts."""
    settings, models, mounts = dict(plan.settings), dict(plan.models), {}
    for key, name in named_models(plan.settings).items():
        if found := model_path(name, Path()):
            path, rest = found
            target = f"/models/{key}/{path.name}"
            mounts[target], settings[key] = path, target + rest
            models.pop(name, None)
            models[target + rest] = target + rest
    return settings, models, mounts


def _copy_code(image: Path) -> None:
    root = Path(fedsim.__file__).parents[1]
    packed = Path(__file__).parents[1] / "image"  # A wheel keeps the root's files here.
    shutil.rmtree(image, ignore_errors=True)
    for package in _PACKAGES:
        ignore = shutil.ignore_patterns("__pycache__", "image")
        shutil.copytree(root / package, image / package, ignore=ignore)
    for name in _BUILD_FILES:
        shutil.copyfile((packed if packed.is_dir() else root) / name, image / name)
