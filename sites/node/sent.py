"""What a site has sent, or would send, for a terminal."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.filesize import decimal

from fedsim.errors import InputError, suggest
from fedsim.hosting.console import new_table, note, plain_console, print_whole
from sites.client.ledger import Entry, read


def read_ledger(kit: Path, run: str | None) -> list[Entry]:
    """Of one run, or else of all. Damaged lines are named on stderr."""
    entries = []
    for entry in read(kit):
        if isinstance(entry, int):
            note(f"Line {entry} of the ledger is cut short or damaged.")
        else:
            entries.append(entry)
    if run is not None and entries:
        runs = list(dict.fromkeys(entry.run for entry in entries if entry.run))
        if run not in runs:
            raise InputError(f"The ledger has no run '{run}'. {suggest(run, runs) if runs else ''}")
        entries = [entry for entry in entries if entry.run == run]
    return entries


def print_ledger(entries: Sequence[Entry]) -> None:
    console = plain_console()
    if not entries:
        console.print("Nothing has been sent.")
        return
    table = new_table(["time (UTC)", "run", "kind", "tensors", "SHA-256"], ["bytes"])
    for entry in entries:
        step = [f"{name} {n}" for name in ("stage", "round") if (n := getattr(entry, name))]
        table.add_row(
            f"{entry.time:%Y-%m-%d %H:%M:%S}",
            entry.run or "-",
            ", ".join([entry.kind, *step]),
            "\n".join(shape_lines({name: sent.shape for name, sent in entry.tensors.items()})),
            entry.sha256[:12],
            f"{entry.bytes:,}",
        )
    print_whole(console, table)
    total = decimal(sum(entry.bytes for entry in entries))
    console.print(f"Messages: {len(entries)}, with {total} in all. --json shows what they said.")


def shape_lines(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    return [f"{name} {list(shape)}" for name, shape in shapes.items()]
