"""From what a program passes to what the rooms take."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from fedsim.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame

    from fedsim.extend import Method
    from server.planning.options import Options
    from server.store import Workspace

File: TypeAlias = str | PathLike[str]
Tables: TypeAlias = "DataFrame | Mapping[str, DataFrame]"
Data: TypeAlias = "File | Tables"
AnyMethod: TypeAlias = "str | type[Method[Any]]"
Values: TypeAlias = Mapping[str, Any]
Json: TypeAlias = dict[str, Any]


def to_path(value: File) -> Path:
    if not isinstance(value, str | PathLike):
        raise InputError(
            f"A {type(value).__name__} cannot stand here. Give a file's or folder's path."
        )
    return Path(value).expanduser()


def maybe_path(value: File | None) -> Path | None:
    return None if value is None else to_path(value)


def listed(value: Any) -> list[Any]:
    """One value stands for a list of it."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [] if value is None else [value]
    return list(value)


def open_workspace(folder: File | None) -> "Workspace":
    from server.store import Workspace

    return Workspace(maybe_path(folder))


def folder_of(data: Data, cache: File | None) -> Path:
    """Tables become a federation in the cache."""
    if isinstance(data, str | PathLike):
        return to_path(data)
    from sites.importers.frames.keeping import write_frames

    return write_frames(data, Path.cwd(), {}, maybe_path(cache))


def gather(
    settings: Values | None = None,
    *,
    data: "Data | None" = None,
    cache: File | None = None,
    config: File | None = None,
    superlink: File | None = None,
    demo: str | None = None,
    preset: str | None = None,
    **flags: Any,
) -> "Options":
    from server.planning.options import Options

    settings = dict(settings or {})
    for values in (settings, flags):
        if values.get("method") is not None:
            values["method"] = method_name(values["method"])
    return Options.gather(
        settings,
        flags,
        maybe_path(config),
        None if superlink is None else str(superlink),
        data=None if data is None else folder_of(data, cache),
        demo=demo,
        preset=preset,
        cache=maybe_path(cache),
    )


def beside_run(
    store: "Workspace", run: str | None, data: "Data | None", cache: File | None
) -> Path | None:
    """`data` for a run that exists. Tables go to its cache, which knows their patients."""
    if data is None:
        return None
    if cache is None and not isinstance(data, str | PathLike):
        cache = store.load(store.find(run)).options.get("cache")
    return folder_of(data, cache)


def method_name(method: AnyMethod) -> str:
    if isinstance(method, str):
        return method
    from fedsim.api.cells import saved_as

    return saved_as(method)
