"""Print users' text as text, and tables with every digit."""

import json

from rich import box
from rich.console import Console
from rich.table import Table


def plain_console(*, stderr: bool = False) -> Console:
    """Site and class names may hold brackets and colons, so markup and emoji are off."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def new_table(words: list[str], numbers: list[str]) -> Table:
    """Columns of words, then columns of numbers."""
    table = Table(box=box.HORIZONTALS, show_edge=False, padding=0)
    for title in words:
        table.add_column(title)
    for title in numbers:
        table.add_column(title, justify="right")
    return table


def print_whole(console: Console, table: Table) -> None:
    """At its natural width: Rich would fit it to the terminal by cutting digits off."""
    table.width = console.measure(table, options=console.options.update_width(100_000)).maximum
    console.print(table)
