"""A comparison as a table: for the terminal, and as text, Markdown and LaTeX."""

import io
import re
from collections import Counter
from collections.abc import Callable

from rich.console import Console
from tabulate import LATEX_ESCAPE_RULES, tabulate

from fedsim.hosting.console import new_table, plain_console, print_whole
from fedsim.tasks import METRICS, TASKS, Task
from server.compare.results.costs import MARKS, explained
from server.reporting.hospitals import FORGETTING, SCREENING, WORST
from server.reporting.reports import Report
from server.reporting.wording import federation_title, percent, with_interval

_TITLES = {
    "site_mean_balanced": "Balanced",
    "site_mean_auroc": "AUROC",
    WORST: "Worst site",
    FORGETTING: "Forgetting",
    "average_accuracy": "Average accuracy",
    "final_accuracy": "Final accuracy",
    "average_dice": "Average Dice",
    "final_dice": "Final Dice",
    "false_alarm_rate": "Alarms",
    "worst_site": "Worst site",
    "forgetting": "Forgetting",
    "patient_sensitivity": "Sensitivity",
    "patient_specificity": "Specificity",
    "validation_site_mean_balanced": "Balanced",
    "validation_balanced_accuracy": "Pooled balanced",
    "validation_log_loss": "Log loss",
    "validation_dice": "Dice",
    "validation_false_alarm_rate": "Alarms",
}
_GIVING_WAY = {"worst_site": WORST, "forgetting": FORGETTING, "average_accuracy": WORST}
"""Scores in accuracy, which have a column only where the one within sites has none."""
_OF_A_PAPER = ("site_mean_balanced", "average_accuracy", "final_accuracy")
"""Its own two scores, and one that always answering the largest class cannot pass."""
_IN_WORDS = {
    "site_mean_balanced": "balanced accuracy within sites",
    "site_mean_auroc": "AUROC within sites",
    WORST: "worst site's balanced accuracy",
    FORGETTING: "forgetting in balanced accuracy",
    "validation_site_mean_balanced": "validation balanced accuracy within sites",
}
_VERDICTS = {"better": "gains", "worse": "loses", "noise": "may be chance", None: "too few to tell"}
MEAN = "Mean over sites"
_YES_OR_NO = {True: "yes", False: "no"}
_NO_SHARES = {
    "validation_log_loss": "{:.3f}",
    "seconds": "{:.0f}",
    "bytes_sent": "{:,.0f}",
    **{f"{kind}_parameters": "{:,.0f}" for kind in ("trainable", "active", "stored")},
}
_MOST_IN_FULL, _MOST_COLUMNS = 8, 4
"""Of more rows than these, each gets one line for its sites: with a column each, if they fit."""
_PAGE = 40
"""Lines of a table in one LaTeX float."""
# Beside tabulate's own rules. After the end of a row, a bracket would begin an argument.
_LATEX = {"|": "$|$", "±": r"$\pm$", "[": "{[}", "]": "{]}"}
_LATEX |= {"†": r"$\dagger$", "‡": r"$\ddagger$", "§": r"\S{}"}

_Table = list[list[str]]
"""The header, then the rows."""


def scale_of(name: str) -> int:
    """Shares are shown in per cent."""
    return 1 if name in _NO_SHARES else 100


def in_words(name: str) -> str:
    words = _IN_WORDS.get(name, name.replace("_", " "))
    return words.replace("dice", "Dice").replace("auroc", "AUROC").replace("f1", "F1")


def print_comparison(comparison: Report, console: Console | None = None) -> None:
    wrapped, console = console is None, console or plain_console()
    console.print(f"\n{title(comparison)}", style="bold")
    for table in _tables(comparison):
        header, *rows = ([label, *(f" {cell}" for cell in cells)] for label, *cells in table)
        print_whole(console, new_table(header[:1], header[1:], rows))
        console.print()
    console.print(*_notes(comparison), sep="\n", soft_wrap=not wrapped)


def as_text(comparison: Report) -> str:
    text = io.StringIO()
    plain = Console(file=text, markup=False, emoji=False, color_system=None, soft_wrap=True)
    print_comparison(comparison, plain)
    return text.getvalue().lstrip()


def as_markdown(comparison: Report) -> str:
    tables = (laid_out(table, "pipe", in_markdown) for table in _tables(comparison))
    notes = map(in_markdown, _notes(comparison))
    return "\n\n".join([f"**{in_markdown(title(comparison))}**", *tables, *notes]) + "\n"


def as_latex(comparison: Report) -> str:
    """A float cannot break across pages, so long tables go on in further ones."""
    first, *notes = _notes(comparison)
    floats: list[list[_Table]] = [[]]
    for header, *rows in _tables(comparison):
        for start in range(0, len(rows), _PAGE):
            part = [header, *rows[start : start + _PAGE]]
            if floats[-1] and sum(len(table) + 2 for table in [*floats[-1], part]) > _PAGE:
                floats.append([])
            floats[-1].append(part)
    lines, marks = [r"% Needs \usepackage{booktabs}."], explained(comparison["rows"])
    for number, tables in enumerate(floats):
        caption = f"{title(comparison)}, continued." if number else f"{title(comparison)}. {first}"
        lines += [r"\begin{table*}", r"\centering\small", rf"\caption{{{_in_latex(caption)}}}"]
        for table in tables:
            tabular = laid_out(table, "latex_booktabs", _one_line)
            lines.append(tabular.translate(str.maketrans(_LATEX)) + r"\par\medskip")
        if below := " ".join(notes if number == len(floats) - 1 else marks):
            lines.append(rf"\parbox{{\linewidth}}{{\footnotesize {_in_latex(below)}}}")
        lines.append(r"\end{table*}")
    return "\n".join([*lines, ""])


def _in_latex(text: str) -> str:
    return _one_line(text).translate(str.maketrans(LATEX_ESCAPE_RULES | _LATEX))


def title(comparison: Report) -> str:
    study = f", study {comparison['study']}" if comparison["study"] else ""
    split = "validation" if comparison["validation"] else "test"
    by_image = ", split by image" if _all_by_image(comparison) else ""
    return f"{federation_title(comparison)}{study}: {split} scores{by_image}"


def label_of(row: Report, comparison: Report) -> str:
    """With what the title cannot say of all rows."""
    marked = row["split_by_image"] and not _all_by_image(comparison)
    epsilon, epsilons = (
        row["privacy"]["epsilon"],
        {r["privacy"]["epsilon"] for r in comparison["rows"]},
    )
    unsaid = epsilon and len(epsilons) > 1 and row["label"] == row["series"]
    label = f"{row['label']}, epsilon {epsilon:g}" if unsaid else row["label"]
    label += " (split by image)" if marked else ""
    return f"{label} {MARKS[row['mark']]}" if row["mark"] else label


def _all_by_image(comparison: Report) -> bool:
    return {row["split_by_image"] for row in comparison["rows"] if row["runs"]} == {True}


def laid_out(table: _Table, style: str, escaped: Callable[[str], str]) -> str:
    header, *rows = ([*map(escaped, row)] for row in table)
    sides = ["left"] + ["right"] * len(header[1:])
    return tabulate(rows, header, style, disable_numparse=True, colalign=sides)


def in_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#$~])", r"\\\1", _one_line(text))


def _one_line(text: str) -> str:
    return text.replace("\n", " ")


def _tables(comparison: Report) -> list[_Table]:
    rows = comparison["rows"]
    tables = [_scores(comparison), *([_tests(comparison)] if rows[1:] else []), _costs(comparison)]
    if len(rows) > _MOST_IN_FULL:
        return tables + _in_brief(comparison)
    tables += [_hospitals(comparison)] if any(row.get("hospitals") for row in rows) else []
    tables += [_differences(row, comparison) for row in rows if row.get("at_sites")]
    return tables + [_gains(row, comparison) for row in rows if row.get("gain")]


def _costs(comparison: Report) -> _Table:
    searched = bool(comparison["search"])
    lines = [
        ["Costs", "Trainable", "Stored", "Sent (MB)", "Seconds", *["Learning rates"] * searched]
    ]
    for row in comparison["rows"]:
        costs, rates = row["costs"], Counter(filter(None, row["learning_rates"]))
        counts = (number_of(n, costs[n]) for n in ("trainable_parameters", "stored_parameters"))
        lines.append([label_of(row, comparison), *counts])
        lines[-1] += [_amount(costs["bytes_sent"], 1e6, 2), _amount(costs["seconds"], 1, 1)]
        chosen = (f"{rate:g}" + f" ({n})" * (len(rates) > 1) for rate, n in sorted(rates.items()))
        lines[-1] += [", ".join(chosen) or "-"] * searched
    return lines


def _amount(value: float | None, unit: float, decimals: int) -> str:
    least = 10.0**-decimals
    if value is None:
        return "-"
    return f"<{least:g}" if value / unit < least else f"{value / unit:,.{decimals}f}"


def _in_brief(comparison: Report) -> list[_Table]:
    """What the tables of sites say of the headline, with one line for each row."""
    key, rows = TASKS[comparison["task"]].headline, comparison["rows"]
    name, first = short_title(key), label_of(rows[0], comparison)
    differences = [row["at_sites"] and row["at_sites"]["scores"].get(key) for row in rows]

    def change(found: Report) -> str:
        bounds = f" ({bounds_of('', found['interval'])})" if found["interval"] else ""
        return number_of("", found["difference"], "+") + bounds

    def table(heading: str, parts: list[Report | None], cell: Callable[[Report], str]) -> _Table:
        given = [(row, part) for row, part in zip(rows, parts, strict=True) if part]
        sites = [*dict.fromkeys(site for _, part in given for site in part["sites"])]
        sites = sites if 1 < len(sites) <= _MOST_COLUMNS else []
        return [[heading, *sites, MEAN]] + [
            [label_of(row, comparison)]
            + [cell(own) if own else "-" for own in (*map(part["sites"].get, sites), part["mean"])]
            for row, part in given
        ]

    tables = [
        table(name, [row["hospitals"] for row in rows], lambda own: with_interval(own, key)),
        table(f"{name}, against {first}", differences, change),
        table("Gain over training alone", [row["gain"] for row in rows], change),
    ]
    return [each for each in tables if each[1:]]


def scores_at_sites(task: Task, *means: Report) -> list[str]:
    """Those that a table of sites shows: the headline, and the others that any mean has."""
    others = (*task.shown[1:2], *SCREENING[:2])
    return [task.headline, *(key for key in others if any(m.get(key) is not None for m in means))]


def short_title(score: str) -> str:
    return METRICS[score.removeprefix("patient_")].short


def chief_scores(comparison: Report) -> list[str]:
    means = (row["hospitals"]["mean"] for row in comparison["rows"] if row["hospitals"])
    return scores_at_sites(TASKS[comparison["task"]], *means)


def _hospitals(comparison: Report) -> _Table:
    """A column for each row of the comparison would not fit a study, so each site has lines."""
    keys = chief_scores(comparison)
    rows = [row for row in comparison["rows"] if row["hospitals"]]
    sites = dict.fromkeys(name for row in rows for name in row["hospitals"]["sites"])
    groups = [(name, [row["hospitals"]["sites"].get(name) for row in rows]) for name in sites]
    groups += [(MEAN, [row["hospitals"]["mean"] for row in rows])] if len(sites) > 1 else []
    return [["Within each site", *map(short_title, keys)]] + [
        [f"{name}: {label_of(row, comparison)}"]
        + [with_interval(scores, key) if key in scores else "-" for key in keys]
        for name, each in groups
        for row, scores in zip(rows, each, strict=True)
        if scores
    ]


def _differences(row: Report, comparison: Report) -> _Table:
    """Of each chief score at each site, out of fold."""
    scores, first = row["at_sites"]["scores"], label_of(comparison["rows"][0], comparison)
    header = [f"{label_of(row, comparison)}, against {first}", "Difference", "95% interval"]
    lines = [[*header, "p", "Holm's p", "Paired"]]
    for key in (key for key in chief_scores(comparison) if key in scores):
        sites = scores[key]["sites"]
        for name, change in [*sites.items(), *[(MEAN, scores[key]["mean"])] * (len(sites) > 1)]:
            lines.append([f"{short_title(key)}: {name}", number_of("", change["difference"], "+")])
            lines[-1] += [bounds_of("", change["interval"]), probability(change["p"])]
            lines[-1] += [probability(change.get("corrected_p")), _YES_OR_NO[change["paired"]]]
    return lines


def _gains(row: Report, comparison: Report) -> _Table:
    gain = row["gain"]
    places = [*gain["sites"].items(), *[(MEAN, gain["mean"])] * (len(gain["sites"]) > 1)]
    title = f"Gain of {label_of(row, comparison)} over {gain['over']}"
    return [[title, "Alone", "Joined", "Gain", "95% interval", "Verdict"]] + [
        [
            *(name, percent(change["before"]), percent(change["after"])),
            *(number_of("", change["difference"], "+"), bounds_of("", change["interval"])),
            "too small to judge" if change["difference"] is None else _VERDICTS[change["verdict"]],
        ]
        for name, change in places
    ]


def bounds_of(score: str, interval: list[float] | None) -> str:
    return " to ".join(number_of(score, bound, "+") for bound in interval or ()) or "-"


def _scores(comparison: Report) -> _Table:
    rows, score = comparison["rows"], comparison["score"]
    defined = [name for name in rows[0]["scores"] if _is_defined(name, comparison)]
    quoted = [name for name in defined if any(name in row["published"] for row in rows)]
    names = [
        name
        for name in dict.fromkeys([*_TITLES, score])
        if name in defined and (name in (score, *quoted) or _is_usual(name, comparison))
    ]
    header = ["", "Runs", *(_heading(name, comparison) for name in names)]
    header += [f"Published {_TITLES[name].lower()}" for name in quoted]
    return [header] + [
        [label_of(row, comparison), str(len(row["runs"]))]
        + [_with_deviation(name, row["scores"][name]) for name in names]
        + [number_of(name, row["published"].get(name)) for name in quoted]
        for row in rows
    ]


def _is_defined(name: str, comparison: Report) -> bool:
    return any(row["scores"].get(name, {}).get("mean") is not None for row in comparison["rows"])


def _is_usual(name: str, comparison: Report) -> bool:
    if "paper" in comparison:
        return name in _OF_A_PAPER
    gives_way = name in _GIVING_WAY and _is_defined(_GIVING_WAY[name], comparison)
    return name.startswith("validation_") == comparison["validation"] and not gives_way


def _heading(name: str, comparison: Report) -> str:
    """Two scores may have one short title, which then goes to the usual one."""
    short = _is_usual(name, comparison) and _TITLES.get(name)
    return short or in_words(name)[0].upper() + in_words(name)[1:]


def _tests(comparison: Report) -> _Table:
    (first, *others), score = comparison["rows"], comparison["score"]
    rows = []
    for row in others:
        test = row["against_first"]
        difference, bounds = (
            number_of(score, test["difference"], "+"),
            bounds_of(score, test["interval"]),
        )
        rows.append([label_of(row, comparison), str(test["n"]), difference, bounds])
        rows[-1] += map(probability, (test["p"], test["corrected_p"]))
    heading = f"{_heading(score, comparison)}, against {label_of(first, comparison)}"
    header = [heading, "Pairs", "Difference", "95% interval", "p", "Holm's p"]
    return [header, *rows]


def _notes(comparison: Report) -> list[str]:
    notes = ["Mean ± standard deviation over the runs. Shares are in %."]
    tests = [row["against_first"] for row in comparison["rows"][1:]]
    if over_patients := [test for test in tests if test["over"] == "patients"]:
        how = "paired " * all(test["paired"] for test in over_patients)
        notes[0] += (
            f" The tests are {how}over patients, out of fold, and p is read from the interval."
        )
    elif tests:
        notes[0] += (
            " The tests are paired t-tests over runs with the same seed and split. All runs draw "
            "on the same cases, so a test says nothing of chance in which cases the sites have."
        )
    notes += explained(comparison["rows"])
    notes.append(
        "Costs are medians over a row's runs: the parameters that it trains in the network, the "
        "numbers in its final model besides the frozen backbone, all that the sites sent, and the "
        "time of the training rounds."
        + " Runs that lost the search are not counted." * bool(comparison["search"])
        + " A single run's time may include filling the feature cache."
        * any(len(row["runs"]) == 1 for row in comparison["rows"])
    )
    if len(comparison["rows"]) > _MOST_IN_FULL:
        if any(row["hospitals"] for row in comparison["rows"]):
            notes.append("The CSV files have every score at every site.")
    elif any(row.get("at_sites") for row in comparison["rows"]):
        notes.append(
            "A difference at a site is tested out of fold, and there Holm's p is corrected "
            "for the number of sites. One that is not paired has too wide an interval, if anything."
        )
    return [*notes, *comparison["notes"]]


def _with_deviation(name: str, score: Report) -> str:
    deviation = "" if score["deviation"] is None else f" ± {number_of(name, score['deviation'])}"
    return number_of(name, score["mean"]) + deviation


def number_of(name: str, value: float | None, plus: str = "") -> str:
    if value is None:
        return "-"
    digits = _NO_SHARES.get(name, "{:.1f}").format(abs(value) * scale_of(name))
    return digits if not digits.strip("0.,") else f"{'-' if value < 0 else plus}{digits}"


def probability(p: float | None) -> str:
    return "-" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"
