"""One file a method. They are imported only when chosen, as they need torch."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from fedsim.errors import InputError, suggest

if TYPE_CHECKING:
    from fedsim.config import Settings
    from fedsim.methods.base import Method
    from fedsim.protocol import BackboneShape

METHODS = {
    "routed": {"classification": "routed:Routed", "segmentation": "routed_masks:RoutedMasks"},
    "dk-ddil": {"classification": "dk_ddil:DkDdil"},
    "dcrm-vit": {"classification": "dcrm_vit:DcrmVit", "segmentation": "dcrm_vit:DcrmVitMasks"},
    "simplecil": {"classification": "simplecil:SimpleCil"},
}


def method_type(name: str, task: str = "classification") -> "type[Method[Any]]":
    if name not in METHODS:
        raise InputError(f"Unknown method '{name}'. {suggest(name, METHODS)}")
    if task not in METHODS[name]:
        able = ", ".join(other for other, tasks in METHODS.items() if task in tasks)
        raise InputError(f"The method '{name}' does no {task}. Choose from: {able}.")
    method: type[Method[Any]] = resolve_name(f"{__name__}.{METHODS[name][task]}")
    return method


def build_method(settings: "Settings", shape: "BackboneShape") -> "Method[Any]":
    return method_type(settings.method, settings.task)(settings, shape)
