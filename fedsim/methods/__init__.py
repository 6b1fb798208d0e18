"""One file a method. They are imported only when chosen, as they need torch."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from fedsim.errors import InputError, suggest

if TYPE_CHECKING:
    from fedsim.methods.base import Method

METHODS = {
    "routed": "fedsim.methods.routed:Routed",
    "dk-ddil": "fedsim.methods.dk_ddil:DkDdil",
}


def method_type(name: str) -> "type[Method[Any]]":
    if name not in METHODS:
        raise InputError(f"Unknown method '{name}'. {suggest(name, METHODS)}")
    method: type[Method[Any]] = resolve_name(METHODS[name])
    return method
