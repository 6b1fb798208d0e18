"""A comparison as a table: for the terminal, and as text, CSV, Markdown and LaTeX."""

import io
import re
from collections.abc import Callable

from rich.console import Console
from tabulate import LATEX_ESCAPE_RULES, tabulate

from fedsim.hosting.console import new_table, plain_console, print_whole
from fedsim.io.spreadsheets import to_csv
from server.reporting.reports import Report
from server.reporting.wording import federation_title

_TITLES = {
    "average_accuracy": "Average",
    "final_accuracy": "Final",
    "final_balanced_accuracy": "Balanced",
    "average_dice": "Average Dice",
    "final_dice": "Final Dice",
    "false_alarm_rate": "Alarms",
    "worst_site": "Worst site",
    "forgetting": "Forgetting",
    "patient_sensitivity": "Sensitivity",
    "patient_specificity": "Specificity",
    "validation_balanced_accuracy": "Balanced",
    "validation_log_loss": "Log loss",
    "validation_dice": "Dice",
    "validation_false_alarm_rate": "Alarms",
}
_NO_SHARES = {
    "validation_log_loss": "{:.3f}",
    "seconds": "{:.0f}",
    **dict.fromkeys(("trainable_parameters", "active_parameters", "bytes_sent"), "{:,.0f}"),
}
# Beside tabulate's own rules. After the end of a row, a bracket would begin an argument.
_LATEX = {"|": "$|$", "±": r"$\pm$", "[": "{[}", "]": "{]}"}

_Table = list[list[str]]
"""The header, then the rows."""


def scale_of(name: str) -> int:
    """Shares are shown in per cent."""
    return 1 if name in _NO_SHARES else 100


def in_words(name: str) -> str:
    words = name.replace("_", " ")
    return words.replace("dice", "Dice").replace("auroc", "AUROC").replace("f1", "F1")


def print_comparison(comparison: Report, console: Console | None = None) -> None:
    console = console or plain_console()
    console.print(f"\n{title(comparison)}", style="bold")
    for table in _tables(comparison):
        header, *rows = ([label, *(f" {cell}" for cell in cells)] for label, *cells in table)
        print_whole(console, new_table(header[:1], header[1:], rows))
        console.print()
    console.print(*_notes(comparison), sep="\n")


def as_text(comparison: Report) -> str:
    text = io.StringIO()
    plain = Console(file=text, markup=False, emoji=False, color_system=None, soft_wrap=True)
    print_comparison(comparison, plain)
    return text.getvalue().lstrip()


def as_markdown(comparison: Report) -> str:
    tables = (_laid_out(table, "pipe", _in_markdown) for table in _tables(comparison))
    notes = map(_in_markdown, _notes(comparison))
    return "\n\n".join([f"**{_in_markdown(title(comparison))}**", *tables, *notes]) + "\n"


def as_latex(comparison: Report) -> str:
    caption = _one_line(" ".join([f"{title(comparison)}.", *_notes(comparison)]))
    lines = [r"% Needs \usepackage{booktabs}.", r"\begin{table*}", r"\centering"]
    lines.append(rf"\caption{{{caption.translate(str.maketrans(LATEX_ESCAPE_RULES | _LATEX))}}}")
    for table in _tables(comparison):
        tabular = _laid_out(table, "latex_booktabs", _one_line)
        lines.append(tabular.translate(str.maketrans(_LATEX)) + r"\par\medskip")
    return "\n".join([*lines, r"\end{table*}", ""])


def as_csv(comparison: Report) -> str:
    """Every score, as fractions."""
    rows, parts = comparison["rows"], ("mean", "deviation")
    names = list(rows[0]["scores"])
    header = ["row", "runs", *(f"{name}_{part}" for name in names for part in parts)]
    header += ["tested", "pairs", "difference", "low", "high", "p", "corrected_p", "split_by_image"]

    def cells(row: Report) -> list[str | float | None]:
        test = row["against_first"] or {}
        return [
            *(row["label"], len(row["runs"])),
            *(row["scores"][name][part] for name in names for part in parts),
            *(comparison["score"], test.get("n"), test.get("difference")),
            *(test.get("interval") or (None, None)),
            *(test.get("p"), test.get("corrected_p"), int(row["split_by_image"])),
        ]

    return to_csv(header, map(cells, rows))


def runs_csv(comparison: Report) -> str:
    names = list(comparison["rows"][0]["scores"])
    lines = (
        [
            *(row["label"], run),
            *(row["scores"][name]["values"][place] for name in names),
            *(row["seeds"][place], row["folds"][place], int(row["split_by_image"])),
        ]
        for row in comparison["rows"]
        for place, run in enumerate(row["runs"])
    )
    return to_csv(["row", "run", *names, "seed", "fold", "split_by_image"], lines)


def title(comparison: Report) -> str:
    study = f", study {comparison['study']}" if comparison["study"] else ""
    split = "validation" if comparison["validation"] else "test"
    by_image = ", split by image" if _all_by_image(comparison) else ""
    return f"{federation_title(comparison)}{study}: {split} scores{by_image}"


def label_of(row: Report, comparison: Report) -> str:
    """With what the title cannot say of all rows."""
    marked = row["split_by_image"] and not _all_by_image(comparison)
    return f"{row['label']}{' (split by image)' if marked else ''}"


def _all_by_image(comparison: Report) -> bool:
    return {row["split_by_image"] for row in comparison["rows"] if row["runs"]} == {True}


def _laid_out(table: _Table, style: str, escaped: Callable[[str], str]) -> str:
    header, *rows = ([*map(escaped, row)] for row in table)
    sides = ["left"] + ["right"] * len(header[1:])
    return tabulate(rows, header, style, disable_numparse=True, colalign=sides)


def _in_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#$~])", r"\\\1", _one_line(text))


def _one_line(text: str) -> str:
    return text.replace("\n", " ")


def _tables(comparison: Report) -> list[_Table]:
    return [_scores(comparison), *([_tests(comparison)] if comparison["rows"][1:] else [])]


def _scores(comparison: Report) -> _Table:
    rows, score = comparison["rows"], comparison["score"]
    names = [
        name
        for name in rows[0]["scores"]
        if name == score
        or (name in _TITLES and name.startswith("validation_") == comparison["validation"])
    ]
    names = [n for n in names if any(row["scores"][n]["mean"] is not None for row in rows)]
    quoted = [name for name in names if any(name in row["published"] for row in rows)]
    header = ["", "Runs", *(_heading(name, comparison) for name in names)]
    header += [f"Published {_TITLES[name].lower()}" for name in quoted]
    return [header] + [
        [label_of(row, comparison), str(len(row["runs"]))]
        + [_with_deviation(name, row["scores"][name]) for name in names]
        + [_number(name, row["published"].get(name)) for name in quoted]
        for row in rows
    ]


def _heading(name: str, comparison: Report) -> str:
    short = name.startswith("validation_") == comparison["validation"] and _TITLES.get(name)
    return short or in_words(name)[0].upper() + in_words(name)[1:]


def _tests(comparison: Report) -> _Table:
    (first, *others), score = comparison["rows"], comparison["score"]
    rows = []
    for row in others:
        test = row["against_first"]
        bounds = " to ".join(_number(score, bound, "+") for bound in test["interval"] or ()) or "-"
        difference = _number(score, test["difference"], "+")
        rows.append([label_of(row, comparison), str(test["n"]), difference, bounds])
        rows[-1] += map(_probability, (test["p"], test["corrected_p"]))
    heading = f"{_heading(score, comparison)}, against {label_of(first, comparison)}"
    header = [heading, "Pairs", "Difference", "95% interval", "p", "Holm's p"]
    return [header, *rows]


def _notes(comparison: Report) -> list[str]:
    notes = ["Mean ± standard deviation over the runs. Shares are in %."]
    if comparison["rows"][1:]:
        notes[0] += (
            " The tests are paired t-tests over runs with the same seed and split. All runs draw "
            "on the same cases, so a test says nothing of chance in which cases the sites have."
        )
    return [*notes, *comparison["notes"]]


def _with_deviation(name: str, score: Report) -> str:
    deviation = "" if score["deviation"] is None else f" ± {_number(name, score['deviation'])}"
    return _number(name, score["mean"]) + deviation


def _number(name: str, value: float | None, plus: str = "") -> str:
    if value is None:
        return "-"
    digits = _NO_SHARES.get(name, "{:.1f}").format(abs(value) * scale_of(name))
    return digits if not digits.strip("0.,") else f"{'-' if value < 0 else plus}{digits}"


def _probability(p: float | None) -> str:
    return "-" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"
