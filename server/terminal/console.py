"""Consoles that print users' text as text, and the wording that commands share."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

from rich.console import Console

from server.store.workspace import Workspace


def plain_console(*, stderr: bool = False) -> Console:
    """Site and class names may hold brackets and colons, so markup and emoji are off."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def percent(score: float | None) -> str:
    return "-" if score is None else f"{100 * score:.1f}"


def command_line(workspace: Workspace, *words: str) -> str:
    """A fedsim command about this workspace, ready to paste."""
    arguments = [_program(), *words]
    if workspace.folder != Workspace().folder:
        arguments += ["--workspace", str(workspace.folder)]
    return subprocess.list2cmdline(arguments) if os.name == "nt" else shlex.join(arguments)


def _program() -> str:
    """`fedsim`, or the way to it where its environment is not active, as under `make run`."""
    script = shutil.which("fedsim", path=sysconfig.get_path("scripts"))
    if script is None or shutil.which("fedsim") == script:
        return "fedsim"
    path = Path(script)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
