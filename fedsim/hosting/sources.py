"""The models that settings name, which a deployed site takes only from sources of its own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsim.methods.registry import METHODS
from fedsim.methods.resolving import acting
from fedsim.plugins import is_plugin
from fedsim.settings.files import PATH_SETTINGS, flatten
from fedsim.settings.sections import DEPLOYED, BackboneSettings


def named_models(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The flat settings whose value could be a path to read, a download or code to run.

    A deployed site takes these only as labels, which it looks up in its own configuration.
    """
    named = {"backbone.name": BackboneSettings().name}
    named |= {key: settings[key] for key in PATH_SETTINGS if settings.get(key) is not None}
    if (method := settings.get("method")) is not None and method not in list(METHODS):
        named["method"] = method
    return named


def deployed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A deployment's or a kit's settings, over the defaults that hospitals expect."""
    return DEPLOYED | flatten(settings)


def planned(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a deployment's or a kit's settings that act. A run may choose another method."""
    used = acting(settings)
    return {key: value for key, value in flatten(settings).items() if key in used}


def model_path(source: str, folder: Path) -> tuple[Path, str] | None:
    """The path that `source` names from `folder`, and what follows it, as in `file.py:Class`."""
    if is_plugin(source):
        return None
    for start in filter(None, (source, source.rpartition(":")[0])):
        if (path := folder / Path(start).expanduser()).exists():
            return path.resolve(), source.removeprefix(start)
    return None
