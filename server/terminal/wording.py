"""Wording that the commands and the dashboard share."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

from server.store.workspace import Workspace


def percent(score: float | None) -> str:
    return "-" if score is None else f"{100 * score:.1f}"


def command_line(workspace: Workspace, *words: str) -> str:
    """A fedsim command about this workspace, ready to paste."""
    elsewhere = workspace.folder != Workspace().folder
    return fedsim_command(*words, *(["--workspace", str(workspace.folder)] if elsewhere else []))


def fedsim_command(*words: str) -> str:
    return quote(_program(), *words)


def quote(*arguments: str) -> str:
    """A command, for this system's shell."""
    return subprocess.list2cmdline(arguments) if os.name == "nt" else shlex.join(arguments)


def _program() -> str:
    """`fedsim`, or the way to it where its environment is not active, as under `make run`."""
    script = shutil.which("fedsim", path=sysconfig.get_path("scripts"))
    if script is None or shutil.which("fedsim") == script:
        return "fedsim"
    path = Path(script)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
