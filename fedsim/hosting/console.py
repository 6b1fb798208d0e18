"""Results go to stdout, and all else to stderr. Users' text stays text, and tables stay whole."""

import json
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedsim.io.spreadsheets import to_csv

_Item = TypeVar("_Item")


def plain_console(*, stderr: bool = False) -> Console:
    """Site and class names may hold brackets and colons, so markup and emoji are off."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_csv(header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> None:
    print(to_csv(header, rows).replace("\r\n", "\n"), end="")  # stdout adds its own line ends.


def show(result: object, for_people: Callable[..., None], *more: object, as_json: bool) -> None:
    """As JSON, or else by `for_people(result, *more)`."""
    if as_json:
        print_json(result)
    else:
        for_people(result, *more)


def note(text: str) -> None:
    print(text, file=sys.stderr)


def confirmed(question: str) -> bool:
    print(question, "[y/N]", end=" ", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


@contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """Gives the function that changes its text. Only a terminal shows it."""
    with plain_console(stderr=True).status("") as status:
        yield lambda text: status.update(Text(text))


def tracked(items: Iterable[_Item], total: int) -> Iterable[_Item]:
    """With a bar, where stderr is a terminal."""
    from rich.progress import track

    console = plain_console(stderr=True)
    if console.is_terminal:
        return track(items, "Reading", total, console=console, transient=True)
    return items


def new_table(words: list[str], numbers: list[str], rows: Iterable[Iterable[str]] = ()) -> Table:
    """Columns of words, then columns of numbers."""
    table = Table(*words, box=box.HORIZONTALS, show_edge=False, padding=0)
    for title in numbers:
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(*row)
    return table


def print_whole(console: Console, table: Table) -> None:
    """At its natural width: Rich would fit it to the terminal by cutting digits off."""
    table.width = console.measure(table, options=console.options.update_width(100_000)).maximum
    console.print(table)


def fedsim_command(*words: str) -> str:
    return quote(_program(), *words)


def quote(*arguments: str) -> str:
    """A command, for this system's shell."""
    return " ".join(map(_for_windows if sys.platform == "win32" else shlex.quote, arguments))


def _for_windows(word: str) -> str:
    """`subprocess.list2cmdline` is not for a shell, and would leave the & of A&E to act."""
    if re.fullmatch(r"[\w+=:./\\-]+", word):
        return word
    # Backslashes are doubled before a quotation mark. An inner mark is too, so that cmd sees pairs.
    return '"' + re.sub(r'(\\+)(?="|\Z)', r"\1\1", word).replace('"', '""') + '"'


def _program() -> str:
    """`fedsim`, or the way to it where its environment is not active, as under `make run`."""
    script = shutil.which("fedsim", path=sysconfig.get_path("scripts"))
    if script is None or shutil.which("fedsim") == script:
        return "fedsim"
    path = Path(script)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
