"""An evaluation as one HTML page, which names no file or patient and loads nothing."""

import os
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from markupsafe import Markup

from fedsim.errors import InputError
from fedsim.io.files import write_atomically
from fedsim.metrics.intervals import Scores
from sites.inference.evaluate.verdict import Table, cautions, findings, has_intervals, size, tables

_MARK = Markup('<meta name="generator" content="fedsim evaluate">')
_PAGE = Markup("""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
{mark}
<title>{title}</title>
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: white;
  max-width: 46rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }}
h1 {{ font-size: 1.5rem; margin-bottom: 0.2rem }}
h2 {{ font-size: 1rem; margin: 1.6rem 0 0.3rem }}
header p, footer {{ color: #55606e; font-size: 0.87rem; margin: 0 }}
footer {{ margin-top: 1.6rem }}
li {{ margin: 0.3rem 0 }}
aside {{ background: #fff6dd; border-left: 4px solid #c98a00;
  margin: 0.4rem 0; padding: 0.3rem 0.7rem }}
section {{ overflow-x: auto; break-inside: avoid }}
table {{ border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }}
th, td {{ border-bottom: 1px solid #d9dee5; padding: 0.3rem 0.5rem; text-align: right }}
tr > :first-child {{ text-align: left; padding-left: 0 }}
@media print {{ body {{ font-size: 10.5pt; margin: 0 auto }} }}
</style></head><body>
<header><h1>{title}</h1>
<p>The model of run {run}, taught by {sites}. Scored on {day}: {size}.</p>
</header>
<ul>{findings}</ul>
{cautions}
{tables}
<footer>{terms} {brackets} A dash is a score that the cases leave undefined. An image is unfamiliar
if it resembles none of the model's sites. No image or score was sent anywhere. For research, not
for diagnosis.</footer>
</body></html>
""")
_TERMS = {
    "classification": "Sensitivity is the share of a class's cases that the model found, and "
    "specificity the share of the other cases that it did not give this class. Balanced accuracy "
    "is the mean of the sensitivities of the classes that have cases.",
    "segmentation": "Dice is the overlap with your outline, over the cases that have the "
    "structure. A false alarm is a case that lacks it, in which the model drew it.",
}
_BRACKETS = "In brackets are 95% intervals, which take the cases of one patient id together."


def check_place(file: Path) -> None:
    """Before the work is done: whether `write_page` may write there."""
    if file.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"Give --to a file whose name ends in .html, not {file}.")
    try:
        if file.is_dir() or not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
            raise InputError(_unwritable(file))
        if os.path.lexists(file) and _MARK.encode() not in file.read_bytes():
            raise InputError(
                f"{file} exists already, and is no evaluation. Give --to another name."
            )
    except OSError as error:
        raise InputError(_unwritable(file)) from error


def write_page(file: Path, result: Scores) -> Path | None:
    """An earlier page that differs is kept under another name, which is returned."""
    check_place(file)
    page, kept = evaluation_page(result).encode(), None
    try:
        if file.exists() and file.read_bytes() != page:
            names = (file.with_stem(f"{file.stem}-{number}") for number in count(1))
            kept = file.rename(next(name for name in names if not os.path.lexists(name)))
        write_atomically(file, page)
    except OSError as error:
        raise InputError(_unwritable(file)) from error
    return kept


def evaluation_page(result: Scores) -> str:
    return _PAGE.format(
        mark=_MARK,
        title=f"How the model does at {result['name']}",
        run=result["model"]["run"],
        sites=", ".join(result["model"]["sites"]),
        day=datetime.now(UTC).astimezone().date().isoformat(),
        size=size(result),
        findings=_tagged("li", findings(result)),
        cautions=_tagged("aside", cautions(result)),
        tables=_tagged("section", map(_table, tables(result))),
        terms=_TERMS[result["task"]],
        brackets=_BRACKETS * has_intervals(result),
    )


def _unwritable(file: Path) -> str:
    return f"Cannot write {file}. Give --to a file in a folder that you may write to."


def _table(table: Table) -> Markup:
    rows = [_tagged("th", table.header), *(_tagged("td", row) for row in table.rows)]
    return _tagged("h2", [table.title]) + _tagged("table", [_tagged("tr", rows)])


def _tagged(tag: str, items: Iterable[str]) -> Markup:
    """Whatever is not `Markup` is escaped."""
    return Markup().join(Markup("<{0}>{1}</{0}>").format(tag, item) for item in items)
