"""Print a check's findings for a person."""

from collections import defaultdict
from collections.abc import Iterator

from fedsim.errors import first_few
from fedsim.hosting.console import new_table, plain_console, print_whole
from sites.check.findings import Findings, SiteFindings
from sites.gate import SKIP_ADVICE, Problem

_SHOWN = 20
_CLASSES_SHOWN = 100
_DIMENSIONS = {None: "", False: "2D ", True: "3D "}


def print_findings(findings: Findings) -> None:
    console = plain_console()
    table = new_table(["Site", "Date", "Formats"], ["Cases", "Patients", "Classes"])
    for site in findings.sites:
        formats = _DIMENSIONS[site.is_volume] + ", ".join(sorted(site.formats))
        day = f"{site.joined or '-'}{'?' if site.listing.earliest_at_most else ''}"
        known, more = len(site.patients) or "", "+?" if site.without_patient_id else ""
        counts = (site.count, f"{known}{more}".lstrip("+") or 0, len(site.classes))
        table.add_row(site.spec.name, day, formats or "-", *map(str, counts))
    print_whole(console, table)
    for site in findings.sites:
        console.print(f"\n{site.spec.name}", style="bold")
        for line in _site_lines(site):
            console.print(f"  {line}")
    console.print()
    for line in (*_privacy_lines(findings), *problem_lines(findings.problems), verdict(findings)):
        console.print(line)


def _site_lines(site: SiteFindings) -> Iterator[str]:
    if classes := [f"{label} {count}" for label, count in site.classes.items()]:
        yield f"Classes: {first_few(classes, _CLASSES_SHOWN)}"
    yield from remarks(site)


def remarks(site: SiteFindings) -> Iterator[str]:
    yield from _cut("Note", site.notes)
    yield from problem_lines(site.problems)


def _privacy_lines(findings: Findings) -> Iterator[str]:
    """Those that are no problem of this run."""
    if privacy := findings.privacy:
        said = {problem.text for problem in findings.problems}
        texts = [privacy["statement"], *privacy["cautions"]]
        yield from _cut("Privacy", [text for text in texts if text not in said])


def problem_lines(problems: list[Problem]) -> Iterator[str]:
    kinds = defaultdict(list)
    for problem in sorted(problems, key=lambda problem: not problem.stops):
        kinds["Error" if problem.stops else "Warning", problem.kind].append(problem.text)
    for (word, _), texts in kinds.items():
        yield from _cut(word, texts)


def _cut(word: str, texts: list[str]) -> Iterator[str]:
    yield from (f"{word}: {text}" for text in texts[:_SHOWN])
    if len(texts) > _SHOWN:
        yield f"... and {len(texts) - _SHOWN} more of this kind. --json lists them all."


def verdict(findings: Findings) -> str:
    errors = set(findings.errors)
    counts = f"Errors: {len(errors)}. Warnings: {len(set(findings.all_problems) - errors)}."
    if not errors:
        needs = " ".join(findings.needs)
        return f"{counts} A run can start{f' with {needs}' if needs else ''}."
    would_help = any(error.kind == "unreadable" for error in errors) and all(
        site.looks for site in findings.sites if site.cases
    )
    advice = f" {SKIP_ADVICE}" if would_help else ""
    return f"{counts} A run would stop.{advice}"
