"""A comparison as a table: for the terminal, and as text, CSV, Markdown and LaTeX."""

import io
import re
from collections.abc import Callable, Iterator

from rich.console import Console
from tabulate import LATEX_ESCAPE_RULES, tabulate

from fedsim.hosting.console import new_table, plain_console, print_whole
from fedsim.io.spreadsheets import to_csv
from fedsim.tasks import METRICS, TASKS, Task
from server.reporting.hospitals import FORGETTING, SCREENING, WORST
from server.reporting.reports import Report
from server.reporting.wording import federation_title, known_scores, percent, with_interval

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
_PRIVACY = ("epsilon", "delta", "estimated")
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
    caption = _one_line(" ".join([f"{title(comparison)}.", *_notes(comparison)]))
    lines = [r"% Needs \usepackage{booktabs}.", r"\begin{table*}", r"\centering"]
    lines.append(rf"\caption{{{caption.translate(str.maketrans(LATEX_ESCAPE_RULES | _LATEX))}}}")
    for table in _tables(comparison):
        tabular = laid_out(table, "latex_booktabs", _one_line)
        lines.append(tabular.translate(str.maketrans(_LATEX)) + r"\par\medskip")
    return "\n".join([*lines, r"\end{table*}", ""])


def as_csv(comparison: Report) -> str:
    """Every score, as fractions."""
    rows, parts = comparison["rows"], ("mean", "deviation")
    names = list(rows[0]["scores"])
    header = ["row", "runs", *(f"{name}_{part}" for name in names for part in parts)]
    header += ["tested", "pairs", "difference", "low", "high", "p", "corrected_p", "split_by_image"]
    header += _PRIVACY

    def cells(row: Report) -> list[str | float | None]:
        test = row["against_first"] or {}
        return [
            *(row["label"], len(row["runs"])),
            *(row["scores"][name][part] for name in names for part in parts),
            *(comparison["score"], test.get("n"), test.get("difference")),
            *(test.get("interval") or (None, None)),
            *(test.get("p"), test.get("corrected_p"), int(row["split_by_image"])),
            *_privacy(row),
        ]

    return to_csv(header, map(cells, rows))


def runs_csv(comparison: Report) -> str:
    names = list(comparison["rows"][0]["scores"])
    lines = (
        [
            *(row["label"], run),
            *(row["scores"][name]["values"][place] for name in names),
            *(row["seeds"][place], row["folds"][place], int(row["split_by_image"])),
            *_privacy(row),
        ]
        for row in comparison["rows"]
        for place, run in enumerate(row["runs"])
    )
    return to_csv(["row", "run", *names, "seed", "fold", "split_by_image", *_PRIVACY], lines)


def hospitals_csv(comparison: Report) -> str:
    """A line for each row and site. The site is blank in the line for their mean."""
    keys, ends = _site_columns(comparison), ("low", "high")
    header = ["row", "site", *(name for k in keys for name in (k, *(f"{k}_{e}" for e in ends)))]
    header += ["alone", "gain", *(f"gain_{end}" for end in ends), "split_by_image", *_PRIVACY]

    def cells(row: Report, site: str | None) -> Iterator[str | float | None]:
        scores, gain = _at(row["hospitals"], site), _at(row["gain"], site)
        yield from (row["label"], site)
        for key in keys:
            yield from (scores.get(key), *(scores["intervals"].get(key) or (None, None)))
        yield from (gain.get("before"), gain.get("difference"))
        yield from gain.get("interval") or (None, None)
        yield from (int(row["split_by_image"]), *_privacy(row))

    rows = (row for row in comparison["rows"] if row["hospitals"])
    return to_csv(header, ([*cells(r, s)] for r in rows for s in (*r["hospitals"]["sites"], None)))


def classes_csv(comparison: Report) -> str:
    """A line for each row, site and class."""
    keys = TASKS[comparison["task"]].rows.scores
    header = [name for key in keys for name in (key, f"{key}_low", f"{key}_high")]
    lines = (
        [row["label"], site, name]
        + [cell for key in keys for cell in (own[key], *(own["intervals"][key] or (None, None)))]
        + [int(row["split_by_image"]), *_privacy(row)]
        for row in comparison["rows"]
        for site, scores in (row["hospitals"]["sites"] if row["hospitals"] else {}).items()
        for name, own in scores["classes"].items()
    )
    return to_csv(["row", "site", "class", *header, "split_by_image", *_PRIVACY], lines)


def tests_csv(comparison: Report) -> str:
    """With folds, a line for each difference from the first row at a site, or in their mean."""
    of_a_class = TASKS[comparison["task"]].rows.scores[0]

    def changes(found: Report) -> Iterator[tuple[str | None, str, str | None, Report]]:
        for key, own in found["scores"].items():
            for site, change in (*own["sites"].items(), (None, own["mean"])):
                yield site, key, None, change
        for site, own in found["classes"].items():
            for name, change in own.items():
                yield site, of_a_class, name, change

    header = ["row", "site", "score", "class", "first", "own", "difference", "low", "high"]
    lines = (
        [
            *(row["label"], site, key, name, *map(change.get, ("before", "after", "difference"))),
            *(change["interval"] or (None, None)),
            *(change["p"], change.get("corrected_p"), int(change["paired"])),
            *(int(row["split_by_image"]), *_privacy(row)),
        ]
        for row in comparison["rows"]
        if row["at_sites"]
        for site, key, name, change in changes(row["at_sites"])
    )
    return to_csv([*header, "p", "corrected_p", "paired", "split_by_image", *_PRIVACY], lines)


def _privacy(row: Report) -> list[float | None]:
    stated = row["privacy"]
    return [stated["epsilon"], stated["delta"], int(not stated["exact_counts"])]


def _at(part: Report | None, site: str | None) -> Report:
    found: Report = (part["sites"].get(site, {}) if site else part["mean"]) if part else {}
    return found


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
    return f"{label}{' (split by image)' if marked else ''}"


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
    tables = [_scores(comparison), *([_tests(comparison)] if rows[1:] else [])]
    tables += [_hospitals(comparison)] if any(row.get("hospitals") for row in rows) else []
    tables += [_differences(row, comparison) for row in rows if row.get("at_sites")]
    return tables + [_gains(row, comparison) for row in rows if row.get("gain")]


def scores_at_sites(task: Task, *means: Report) -> list[str]:
    """Those that a table of sites shows: the headline, and the others that any mean has."""
    others = (*task.shown[1:2], *SCREENING[:2])
    return [task.headline, *(key for key in others if any(m.get(key) is not None for m in means))]


def short_title(score: str) -> str:
    return METRICS[score.removeprefix("patient_")].short


def _chief_scores(comparison: Report) -> list[str]:
    means = (row["hospitals"]["mean"] for row in comparison["rows"] if row["hospitals"])
    return scores_at_sites(TASKS[comparison["task"]], *means)


def _site_columns(comparison: Report) -> list[str]:
    """In a file, a score that could be known has its column even where no site has it."""
    keys = TASKS[comparison["task"]].within_sites[:2]
    known = max((known_scores(row, keys) for row in comparison["rows"]), key=len)
    return list(dict.fromkeys([*known, *_chief_scores(comparison)]))


def _hospitals(comparison: Report) -> _Table:
    """A column for each row of the comparison would not fit a study, so each site has lines."""
    keys = _chief_scores(comparison)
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
    for key in (key for key in _chief_scores(comparison) if key in scores):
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
    if any(row.get("at_sites") for row in comparison["rows"]):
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
