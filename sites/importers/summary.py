"""Tell the user what was imported, beside what the paper counted."""

from collections.abc import Sequence
from pathlib import Path

from fedsim.errors import first_few
from fedsim.hosting.console import new_table, plain_console, print_whole
from sites.importers.plan import Entry, Plan


def print_summary(plan: Plan, folders: dict[str, str], dest: Path) -> None:
    console = plain_console()
    console.print(f"Imported {plan.name} into {dest}\n")
    table = new_table(["Site"], [plan.groups.capitalize(), "Classes", "Cases", "Paper"])
    for site, entries in plan.sites.items():
        row = _counts(_cases(plan, entries), _patients(entries), plan.paper_cases.get(site))
        table.add_row(folders.get(site, site), *row)
    if len(plan.sites) > 1:
        pools = [plan.entries] if plan.hospital else plan.sites.values()
        cases = [case for entries in plan.sites.values() for case in _cases(plan, entries)]
        table.add_section()
        table.add_row("Total", *_counts(cases, sum(map(_patients, pools)), plan.paper_total))
    print_whole(console, table)
    console.print()
    for line in [_paper_line(plan), plan.order_note, *_losses(plan), *plan.notes]:
        console.print(line)


def _cases(plan: Plan, entries: Sequence[Entry]) -> Sequence[Entry]:
    """One entry for each, as a run of this federation will count them."""
    if not plan.settings.get("by_case"):
        return entries
    return [*{entry.case_id or place: entry for place, entry in enumerate(entries)}.values()]


def _patients(entries: Sequence[Entry]) -> int:
    return len({entry.patient_id for entry in entries} - {""})


def _counts(entries: Sequence[Entry], patients: int, paper: int | None) -> list[str]:
    present = {name for entry in entries for name, mark in entry.findings.items() if mark == "1"}
    classes = len(present or {entry.label for entry in entries if entry.label})
    return [
        f"{patients:,}" if patients else "-",
        str(classes),
        f"{len(entries):,}",
        f"{paper:,}" if paper else "-",
    ]


def _paper_line(plan: Plan) -> str:
    if not plan.paper:
        return "Paper: there is no published count to compare with."
    gap = "" if plan.paper_cases else " It gives no count for each site."
    return f"Paper: {plan.paper}.{gap}"


def _losses(plan: Plan) -> list[str]:
    lines = [
        f"Left out {count:,} row{'s' * (count > 1)} {reason}."
        for reason, count in plan.left_out.items()
        if count
    ] or ["Left out no row."]
    examples = f" ({first_few(plan.not_found, 3)})" if plan.not_found else ""
    lines.append(f"Images not found: {len(plan.not_found):,}{examples}.")
    if empty := [site for site, entries in plan.sites.items() if not entries]:
        lines.append(f"Not in the federation, for lack of images: {', '.join(empty)}.")
    return lines
