"""A user's own method, named as FILE.py:CLASS or plugin:NAME. Loading it runs its code."""

import ast
import inspect
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from fedsim import plugins
from fedsim.errors import InputError, suggest
from fedsim.fingerprints import fingerprint
from fedsim.text import read_text

if TYPE_CHECKING:
    from fedsim.methods.base import Method

_LIBRARIES = {"numpy", "pydantic", "scipy", "sklearn", "timm", "torch", *sys.stdlib_module_names}
_READ_ANY = {"model_dump", "model_dump_json", "getattr", "attrgetter", "vars", "__dict__"}


class Own(NamedTuple):
    file: Path | None
    """None for a plug-in."""
    name: str
    """The class's, or the plug-in's with its prefix."""


def own_method(name: object) -> Own | None:
    """If `name` stands for code that is not fedsim's. Nothing is looked up."""
    if plugins.is_plugin(name):
        return Own(None, str(name))
    file, _, attribute = str(name).rpartition(":")
    return Own(Path(file), attribute) if file.endswith(".py") else None


def load_method(path: Path | None, attribute: str) -> "type[Method[Any]]":
    from fedsim.methods.base import Method

    found = _class_in(path, attribute) if path else plugins.load("method", attribute)
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise InputError(
            f"'{attribute}' is no method. Its entry point must name a subclass of "
            "fedsim.extend.Method."
        )
    if inspect.isabstract(found):
        missing, place = ", ".join(sorted(found.__abstractmethods__)), f" in {path}" * bool(path)
        raise InputError(f"The method '{attribute}'{place} must also define: {missing}.")
    return found


def code_fingerprint(own: Own, *, imports: bool = True) -> str:
    """Of a plug-in's package, or of a file and those that it `imports`. It runs none of them."""
    if not own.file:
        return plugins.code_fingerprint("method", own.name)
    beside = companions(own.file) if imports else []
    # As text, they have the same line ends on every system, and so the same fingerprint.
    return fingerprint(read_text(own.file), own.name, *map(read_text, beside))


def _class_in(path: Path, attribute: str) -> type:
    from fedsim.methods.base import Method

    module = _module(path)
    methods = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Method)
        if value.__module__ == module.__name__ or name == attribute
    }
    if attribute not in methods:
        advice = suggest(attribute, methods) if methods else "Subclass fedsim.extend.Method."
        raise InputError(f"{path} has no method '{attribute}'. {advice}")
    return methods[attribute]


def names_in(path: Path) -> set[str] | None:
    """The attributes that the file reads, or None if it may read settings that it does not name."""
    names = set()
    for node in ast.walk(ast.parse(read_text(path))):
        match node:
            case ast.Attribute(attr=name) | ast.Name(id=name, ctx=ast.Load()):
                names.add(name)
    foreign = [name for name in _imports(path) if name.partition(".")[0] not in _LIBRARIES]
    public = ("fedsim.extend", "fedsim.errors")
    return None if names & _READ_ANY or any(not n.startswith(public) for n in foreign) else names


def companions(path: Path) -> list[Path]:
    """The user's own files that it imports, directly or not. A package counts whole."""
    files = [path]
    for file in files:
        tops = {name.partition(".")[0] for name in _imports(file)}
        for top in sorted(tops - _LIBRARIES - {"", "__main__", "fedsim", "server", "sites"}):
            files += [each for each in _own_files(top) if each not in files]
    return files[1:]


def _own_files(module: str) -> list[Path]:
    if (spec := find_spec(module)) is None:
        return []
    places = [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""]]
    own = [place for place in places if not {"site-packages", "dist-packages"} & {*place.parts}]
    found = (
        sorted(place.rglob("*.py")) if place.name and place.is_dir() else [place] for place in own
    )
    return [file for files in found for file in files if file.suffix == ".py"]


def _imports(path: Path) -> list[str]:
    """Dotted names. Relative ones begin with a dot."""
    try:
        tree = ast.parse(read_text(path))
    except SyntaxError:  # Then nothing has imported it.
        return []
    names = []
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                names += [alias.name for alias in aliases]
            case ast.ImportFrom(module=module, names=aliases, level=level):
                names += [f"{'.' * level}{module}.{alias.name}" for alias in aliases]
    return names


def _module(path: Path) -> ModuleType:
    """Run once for each content that the file has."""
    source = read_text(path)
    name = f"fedsim_method_{fingerprint(str(path), source)[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except Exception as error:
            del sys.modules[name]
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
            raise InputError(
                f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}. Mend the file."
            ) from error
    return sys.modules[name]


def anchor_method(name: str, folder: Path = Path()) -> str:
    """With an absolute path, if it names a file."""
    own = own_method(name)
    return f"{(folder / own.file.expanduser()).resolve()}:{own.name}" if own and own.file else name
