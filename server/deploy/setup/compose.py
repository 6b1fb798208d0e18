"""A federation as a Docker Compose project on one machine: a real deployment in containers."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

import fedsim
from fedsim.errors import InputError
from fedsim.fingerprints import fingerprint
from fedsim.hosting.sources import deployed, model_path, named_models
from fedsim.methods.resolving import resolve_settings
from server.deploy.setup.compose_files import SIGNATURE, Mounts, Project
from server.deploy.setup.mounts import View, view_of
from server.deploy.setup.plan import Plan, slug
from server.embedded import Embedded, reach_of
from server.planning.options import Options

PLAN = "plan.json"

_PACKAGES = ("dashboard", "fedsim", "server", "sites")
_BUILD_FILES = ("Dockerfile", "README.md", "constraints.txt", "pyproject.toml")


def write_project(
    options: Options, folder: Path, *, whole_folders: bool = False
) -> dict[str, View]:
    """The compose files, the plan, and the code to build the image from. Returns what sites see."""
    folder = folder.expanduser().resolve()
    if folder.is_file() or (any(folder.glob("*")) and not _is_project(folder)):
        raise InputError(f"{folder} is a file, or holds other files. Name a new folder with --to.")
    plan = Plan.of_federation(options)
    reach = reach_of(Embedded.open(options).sites, resolve_settings(deployed(plan.settings)).task)
    views = {
        site: view_of(plan.specs[site], reach[site], whole_folders=whole_folders)
        for site in plan.roster.sites
    }
    specs = {site: view.spec for site, view in views.items()}
    hospitals = {f"hospital-{name}": views[site].mounts for site, name in plan.slugs().items()}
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
        user=_user(),
    )
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in {PLAN: written, **project.files()}.items():
        (folder / name).write_text(text, encoding="utf-8", newline="\n")
    _copy_code(folder / "image")
    return views


def _user() -> dict[str, int]:
    """Windows has no such numbers, and no container runs as root."""
    if sys.platform != "win32" and os.getuid():
        return {"UID": os.getuid(), "GID": os.getgid()}
    return {}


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
