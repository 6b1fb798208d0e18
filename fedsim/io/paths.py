"""An export holds no full path. The machine that made it remembers them, outside the export."""

import json
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import platformdirs

from fedsim.fingerprints import fingerprint
from fedsim.io.files import write_atomically

_FULL = re.compile(r"(local-dir:)?([/\\]|~\w*[/\\]|[A-Za-z]:[/\\])")


def last_names(value: Any) -> Any:
    """With each full path, in any system's style, cut down to its last name."""
    if isinstance(value, Mapping):
        return {key: last_names(each) for key, each in value.items()}
    if isinstance(value, list):
        return [last_names(each) for each in value]
    return PureWindowsPath(value).name if isinstance(value, str) and _FULL.match(value) else value


def remember(run: str, settings: Mapping[str, Any]) -> None:
    """`settings` are those that hold paths, by dotted name."""
    file = _file(run)
    try:
        write_atomically(file, json.dumps(settings).encode(), secret=True)
    except OSError as error:
        logging.getLogger(__name__).warning(
            "Cannot write to %s (%s), so the export will not find the files of %s by itself. "
            "Set FEDSIM_PATHS to another folder, and export again.",
            file.parent,
            error.strerror,
            ", ".join(settings),
        )


def remembered(run: str) -> dict[str, Any]:
    try:
        return dict(json.loads(_file(run).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def methods_folder() -> Path:
    """Where the methods that were defined in a notebook are saved as files."""
    return _file("").parent.resolve() / "methods"


def _file(run: str) -> Path:
    """Not in the cache, which may be erased while exports are in use."""
    folder = os.environ.get("FEDSIM_PATHS") or platformdirs.user_data_path("fedsim") / "paths"
    return Path(folder).expanduser() / f"{fingerprint(run)[:32]}.json"
