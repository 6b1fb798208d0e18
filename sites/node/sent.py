"""What a site has sent, or would send, for a terminal."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rich.filesize import decimal
from rich.table import Table

from fedsim import protocol
from fedsim.errors import InputError, first_few, suggest
from fedsim.hosting.console import new_table, note, plain_console, print_whole
from fedsim.privacy.accountant import cost_of
from fedsim.privacy.guarantee import budget_text
from sites.catalogue.case import SPLITS
from sites.client.kit import account_of
from sites.client.ledger import Entry, read
from sites.privacy.account import Account

_FREE = (protocol.Consent.kind, protocol.Unmask.kind, "failure")
"""The kinds of message that need no noise."""


def read_ledger(kit: Path, run: str | None) -> list[Entry]:
    """Of all runs, among which must be `run`. Damaged lines are named on stderr."""
    entries = []
    for entry in read(kit):
        if isinstance(entry, int):
            note(f"Line {entry} of the ledger is cut short or damaged.")
        else:
            entries.append(entry)
    if run is not None and entries and run not in (runs := _runs(entries)):
        raise InputError(f"The ledger has no run '{run}'. {suggest(run, runs) if runs else ''}")
    return entries


def of_run(entries: Sequence[Entry], run: str | None) -> list[Entry]:
    return [entry for entry in entries if run in (None, entry.run)]


def print_ledger(kit: Path, entries: Sequence[Entry], run: str | None) -> None:
    """The messages are shown even if the account cannot be read. That error comes last."""
    console, shown = plain_console(), of_run(entries, run)
    try:
        account = account_of(kit)
        account.allowances()
    except InputError:
        _print_messages(shown, None)
        raise
    policy = account.policy
    whole = None if policy.epsilon is None else cost_of(policy.epsilon, policy.delta)
    _print_messages(shown, whole)
    runs = [run] if run and shown else [*dict.fromkeys([*_runs(entries), *account.allowances()])]
    if runs:
        console.print()
        print_whole(console, _by_run(runs, entries, account, whole))
    for sentence in (*_legend(shown, account, whole), *_totals(entries, account)):
        console.print(sentence)


def shape_lines(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    return [f"{name} {list(shape)}" for name, shape in shapes.items()]


def _print_messages(entries: Sequence[Entry], whole: float | None) -> None:
    console = plain_console()
    if not entries:
        console.print("Nothing has been sent.")
        return
    words = ["time (UTC)", "run", "kind", "tensors", "SHA-256", "patients"]
    table = new_table(words, ["share", "bytes"])
    for entry in entries:
        step = [f"{name} {n}" for name in ("stage", "round") if (n := getattr(entry, name))]
        share = "no noise" if _is_uncovered(entry) else "free"
        if spent := entry.spent:
            share = "repeat" if spent.repeated else _share(spent.cost, whole)
        table.add_row(
            f"{entry.time:%Y-%m-%d %H:%M:%S}",
            entry.run or "-",
            ", ".join([entry.kind, *step]),
            "\n".join(shape_lines({name: sent.shape for name, sent in entry.tensors.items()})),
            entry.sha256[:12],
            spent.patients if spent else "-",
            share,
            f"{entry.bytes:,}",
        )
    print_whole(console, table)
    total = decimal(sum(entry.bytes for entry in entries))
    console.print(f"Messages: {len(entries)}, with {total} in all. --json shows what they said.")


def _by_run(
    runs: list[str], entries: Sequence[Entry], account: Account, whole: float | None
) -> Table:
    """What was spent comes from the account, which also has what a crash kept from leaving."""
    allowances = account.allowances()
    table = new_table(["run"], ["messages", "repeats", "no noise", *SPLITS, "epsilon"])
    for run in runs:
        own, spent = of_run(entries, run), ["-"] * (len(SPLITS) + 1)
        if allowance := allowances.get(run):
            spent = [_share(allowance.spent_on(split), whole) for split in SPLITS]
            spent.append(f"{account.spent(run):.2f}")
        repeats = sum(entry.spent.repeated for entry in own if entry.spent)
        table.add_row(run, *map(str, (len(own), repeats, sum(map(_is_uncovered, own)))), *spent)
    return table


def _legend(entries: Sequence[Entry], account: Account, whole: float | None) -> Iterator[str]:
    paid = [entry for entry in entries if entry.spent]
    if paid and whole:
        yield (
            "Shares are of this site's budget. In one run, a patient pays for the messages on "
            "their own split and on all. Shares add up, and epsilons do not."
        )
    if any(entry.spent and entry.spent.repeated for entry in paid):
        yield "A repeat sent the same numbers again, and cost nothing."
    if {entry.run for entry in paid} - account.allowances().keys():
        yield "A run that a site joined or withdrew from spends in the row of the first before it."


def _totals(entries: Sequence[Entry], account: Account) -> Iterator[str]:
    policy, spent = account.policy, f"Spent in all: epsilon {account.spent():.2f}"
    if policy.epsilon is None:
        yield f"{spent} at delta {policy.delta:g}, by messages with noise. This site sets no limit."
    else:
        left = account.left(policy.delta)
        rest = f"A new run could have epsilon {left:g}." if left else "Nothing is left."
        yield f"{spent}, of a budget of {budget_text(policy.epsilon, policy.delta)}. {rest}"
    if uncovered := [entry for entry in entries if _is_uncovered(entry)]:
        yield (
            f"Messages that ever left without noise: {len(uncovered)}, in "
            f"{first_few(_runs(uncovered))}. No budget covers them."
        )
    elif entries:
        yield "No message that needs noise has ever left without it."


def _is_uncovered(entry: Entry) -> bool:
    return entry.spent is None and entry.kind not in _FREE


def _share(cost: float, whole: float | None) -> str:
    return f"{cost / whole:.1%}" if whole else "noise"


def _runs(entries: Sequence[Entry]) -> list[str]:
    return list(dict.fromkeys(entry.run for entry in entries if entry.run))
