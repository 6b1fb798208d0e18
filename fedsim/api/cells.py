"""A method that is given as a class. One from a notebook's cells is saved as a file.

The file holds the class and just those definitions that it uses. It is then a method file like any
other, so a run can be resumed and its model opened after the notebook is closed.
"""

import ast
import inspect
import symtable
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import BaseModel

from fedsim.errors import InputError
from fedsim.fingerprints import fingerprint
from fedsim.io.files import write_atomically
from fedsim.io.paths import methods_folder
from fedsim.methods.own import load_method
from fedsim.text import read_text

_DEFINITIONS = (ast.ClassDef, ast.FunctionDef)
_OR_A_FILE = "Or save the method in a file, and give method='FILE.py:CLASS'."


def saved_as(method: object) -> str:
    """The class as FILE.py:CLASS."""
    if not isinstance(method, type):
        raise InputError(
            f"The method is a {type(method).__name__}. Give its name, or the class itself "
            "without calling it."
        )
    source, home = _source_of(method), method.__module__
    file = getattr(sys.modules.get(home), "__file__", None) or ""
    if home != "__main__" and Path(file).name == f"{home}.py":
        return f"{file}:{method.__name__}"
    # Other code gets another file, so that earlier runs keep theirs.
    saved = methods_folder() / fingerprint(source)[:16] / f"{method.__name__}.py"
    try:
        write_atomically(saved, source.encode(), secret=True)
    except OSError as error:
        raise InputError(
            f"Cannot save the method as {saved}: {error.strerror}. "
            "Set FEDSIM_PATHS to another folder."
        ) from error
    _check_saved(method, saved)
    return f"{saved}:{method.__name__}"


def _source_of(method: type) -> str:
    """A module that defines the class under its own name."""
    if method.__qualname__ != method.__name__:
        raise InputError(
            f"The method '{method.__name__}' is defined inside a function or a class. Define it at "
            f"the top level of a cell. {_OR_A_FILE}"
        )
    if method.__module__ != "__main__":
        return f"from {method.__module__} import {method.__name__}\n"
    return _Cells(method.__name__).source()


def _check_saved(method: type, file: Path) -> None:
    """The text of the cells may no longer be what made the class."""
    saved = load_method(file, method.__name__)
    if method.__module__ != "__main__":
        return
    live, made = vars(sys.modules["__main__"]), vars(sys.modules[saved.__module__])
    pairs = {name: (live.get(name), made[name]) for name in made if not name.startswith("__")}
    for name, (ours, theirs) in (pairs | {method.__name__: (method, saved)}).items():
        if _outline(ours, "__main__") != _outline(theirs, saved.__module__):
            raise InputError(
                f"'{name}' is not what the latest cells define, so the method cannot be saved. "
                f"Run the cells that define it and all that it uses again, in order. {_OR_A_FILE}"
            )


class _Cells:
    """The statements that this process has run at its top level: a notebook's, or a script's."""

    def __init__(self, method: str) -> None:
        self._method, self._names = method, vars(sys.modules["__main__"])
        script = Path(self._names.get("__file__", ""))
        history = self._names.get("_ih")  # IPython's, with its magics turned into Python.
        cells = history or ([read_text(script)] if script.is_file() else [])
        self._imports: list[ast.Import | ast.ImportFrom] = []
        self._definitions: dict[str, str] = {}
        for cell in cells:
            with suppress(SyntaxError):
                self._read(cell)
        self._head: set[str] = set()
        self._body: list[str] = []
        self._seen: set[str] = set()
        self._wanted = [method]

    def source(self) -> str:
        for name in self._wanted:
            self._add(name)
        return "\n\n\n".join(["\n".join(sorted(self._head)), *self._body]).lstrip() + "\n"

    def _read(self, cell: str) -> None:
        tree, lines = ast.parse(cell), cell.split("\n")
        self._imports += [n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
        for node in (node for node in tree.body if isinstance(node, _DEFINITIONS)):
            first = min(each.lineno for each in (node, *node.decorator_list))
            self._definitions[node.name] = "\n".join(lines[first - 1 : node.end_lineno])

    def _add(self, name: str) -> None:
        """After all that must be there when it is defined."""
        if name in self._seen or (name not in self._names and name != self._method):
            return
        self._seen.add(name)
        value = self._names.get(name)
        is_own = getattr(value, "__module__", None) == "__main__" and hasattr(value, "__name__")
        if is_own and name in self._definitions:
            source = self._definitions[name]
            for used, at_once in sorted(_globals_in(symtable.symtable(source, name, "exec"))):
                if at_once:
                    self._add(used)
                else:
                    self._wanted.append(used)
            self._body.append(source)
        elif is_own or name == self._method:
            raise InputError(
                f"The source of '{name}' cannot be found. Define it with class or def, at the top "
                f"level of a cell without %%magic. {_OR_A_FILE}"
            )
        elif _is_plain(value):
            self._head.add(f"{name} = {value!r}")
        elif imports := {*self._imports_of(name, value)}:
            self._head |= imports
        else:
            raise InputError(
                f"The method '{self._method}' uses '{name}', a {type(value).__name__} that lives "
                "only in this process. A method may use imports, functions, classes and plain "
                f"numbers, texts or lists from other cells. Make '{name}' inside the class."
            )

    def _imports_of(self, name: str, value: Any) -> Iterator[str]:
        if isinstance(value, ModuleType) and value.__name__ == name:
            yield f"import {name}"
        for node in self._imports:
            for alias in node.names:
                own = name if alias.name == "*" else alias.name
                renamed = f" as {name}" * (own != name)
                if isinstance(node, ast.ImportFrom):
                    found = getattr(sys.modules.get(node.module or ""), own, None)
                    if (alias.asname or own) == name and found is value:
                        yield f"from {node.module} import {own}{renamed}"
                elif alias.asname == name and sys.modules.get(own) is value:
                    yield f"import {own}{renamed}"
                elif not alias.asname and own.startswith(f"{name}.") and own in sys.modules:
                    yield f"import {own}"


def _globals_in(table: symtable.SymbolTable, at_once: bool = True) -> Iterator[tuple[str, bool]]:
    """Each with whether it is needed to define the thing, and not only when that is called."""
    for symbol in table.get_symbols():
        name = symbol.get_name()
        # A class body may read a global of the name that it then assigns, as in `rate = rate`.
        shadowed = isinstance(table, symtable.Class) and _is_plain(
            vars(sys.modules["__main__"]).get(name, object)
        )
        if symbol.is_referenced() and (symbol.is_global() or shadowed) and name[:2] != "__":
            yield name, at_once
    for child in table.get_children():
        yield from _globals_in(child, at_once and not isinstance(child, symtable.Function))


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return type(value) is dict and all(map(_is_plain, [*value, *value.values()]))
    if isinstance(value, list | tuple):
        return type(value) in (list, tuple) and all(map(_is_plain, value))
    if type(value) is float:
        return repr(value)[-1].isdigit()  # Not inf or nan.
    return type(value) in (str, bytes, int, bool, type(None))


def _outline(value: Any, module: str) -> object:
    """What can be compared of something that `module` defines, or that it holds."""
    value = getattr(value, "__func__", None) or getattr(value, "fget", None) or value
    if isinstance(value, BaseModel):
        return repr(value)
    if _is_plain(value) or getattr(value, "__module__", None) != module:
        return value if _is_plain(value) else getattr(value, "__name__", type(value).__name__)
    if isinstance(value, type):
        parts = {k: v for k, v in vars(value).items() if k[:2] != "__" or inspect.isfunction(v)}
        parts |= {k: v.default for k, v in getattr(value, "model_fields", {}).items()}
        bases = [_outline(base, module) for base in value.__bases__]
        return bases, {name: _outline(part, module) for name, part in parts.items()}
    if not inspect.isfunction(value := inspect.unwrap(value)):
        return type(value).__name__
    defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    with suppress(OSError):  # A dataclass's own functions have no source.
        return inspect.getsource(value).strip(), [_outline(each, module) for each in defaults]
    return None
