"""Methods and backbones that other packages offer by entry point, named as plugin:NAME.

No built-in method or model has such a name, so a plug-in cannot stand in for one. Nothing of a
package is imported until its plug-in is loaded by name.
"""

from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fedsim.errors import InputError, first_few, suggest
from fedsim.fingerprints import fingerprint

Kind = Literal["method", "backbone"]

PREFIX = "plugin:"
_GROUPS: dict[Kind, str] = {"method": "fedsim.methods", "backbone": "fedsim.backbones"}


class _Loaded(NamedTuple):
    offered: Any
    code: str


_loaded: dict[tuple[Kind, str], _Loaded] = {}


def is_plugin(name: object) -> bool:
    return isinstance(name, str) and name.startswith(PREFIX)


def installed(kind: Kind) -> list[str]:
    return sorted(PREFIX + name for name in entry_points(group=_GROUPS[kind]).names)


def load(kind: Kind, name: str) -> Any:
    """What the entry point names. This runs the package's code."""
    if (kind, name) not in _loaded:
        entry = _entry(kind, name)
        code = _fingerprint(entry)
        try:
            _loaded[kind, name] = _Loaded(entry.load(), code)
        except Exception as error:
            raise broken(kind, name, error) from error
    return _loaded[kind, name].offered


def code_fingerprint(kind: Kind, name: str) -> str:
    """Of the code that this process runs or would run. It imports nothing."""
    # A process keeps the code that it has imported, even if the package is upgraded meanwhile.
    known = _loaded.get((kind, name))
    return known.code if known else _fingerprint(_entry(kind, name))


def broken(kind: Kind, name: str, error: Exception) -> InputError:
    return InputError(
        f"The {kind} '{name}' does not load: {type(error).__name__}: {error}. "
        "Mend its package, or install it again."
    )


def _entry(kind: Kind, name: str) -> EntryPoint:
    # A site allows a name, so that must stand for one package, whichever kind is asked for.
    named = entry_points(name=name.removeprefix(PREFIX))
    named_here = [entry for entry in named if entry.group in _GROUPS.values()]
    if len(owners := sorted({entry.dist.name for entry in named_here if entry.dist})) > 1:
        raise InputError(f"The packages {first_few(owners)} all offer '{name}'. Keep only one.")
    for entry in (entry for entry in named_here if entry.group == _GROUPS[kind]):
        return entry
    others = installed(kind)
    raise InputError(
        f"No installed package offers the {kind} '{name}'. Install the one that has it as an "
        f"entry point in {_GROUPS[kind]}. {suggest(name, others) if others else ''}".strip()
    )


def _fingerprint(entry: EntryPoint) -> str:
    """Its version and Python files, the same wherever and however it is installed."""
    files: dict[str, Path] = {}
    for listed in (entry.dist and entry.dist.files) or ():
        if listed.suffix == ".py" and not listed.parts[0].startswith(("..", "__editable__")):
            files[listed.as_posix()] = Path(str(listed.locate()))
    # An editable install lists none of its files, and a folder may hide the installed ones.
    if spec := find_spec(entry.module.partition(".")[0]):
        for place in map(Path, spec.submodule_search_locations or [spec.origin or ""]):
            found = place.rglob("*.py") if spec.submodule_search_locations else [place]
            files |= {file.relative_to(place.parent).as_posix(): file for file in found}
    sources = {
        name: file.read_bytes().replace(b"\r\n", b"\n").decode("latin-1")
        for name, file in files.items()
        if file.is_file()
    }
    return fingerprint(entry.value, entry.dist and entry.dist.version, sources)
