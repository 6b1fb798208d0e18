"""What the model finds and misses, diagnosis by diagnosis."""

from collections.abc import Sequence

from dashboard.blocks import (
    Blocks,
    Cell,
    Chart,
    Columns,
    Count,
    Figures,
    Heading,
    Note,
    Notice,
    Score,
    Table,
)
from dashboard.charts.diagnostics import calibration_curve, roc_curves
from dashboard.charts.grids import count_grid
from dashboard.reading import count, counts_what, score, share
from dashboard.wording import NOT_TALLIED, diseases, in_units, listed, target
from server.reporting.reports import Report
from server.reporting.wording import answered

# With fewer cases than these a curve is mostly luck.
_FEWEST_FOR_ROC = 10
_FEWEST_IN_BIN = 10


def screening(report: Report, found: Report | None) -> Blocks:
    if not report["settings"]["positive"]:
        return
    yield Heading(f"Screening: {diseases(report)}")
    if not found:
        yield Notice("info", "This is worked out when the model is next tested at every hospital.")
        return
    if found["missed"] is None:
        yield Notice("info", found["undefined"]["missed"])
        return
    cells: dict[str, Cell] = {**screening_errors(found), **screening_rates(found)}
    yield Figures(cells)
    one = answered(report)
    counting = (
        f"These count {one}s, as no patient id is given"
        if found["unit"] == f"{one}s"
        else f"These count {found['unit']}: one flagged {one} flags all that belong with it"
    )
    yield Note(
        f"{counting}. {'A case' if one == 'case' else 'An image'} is flagged "
        "from a threshold that was set on cases held back from "
        f"training and testing, to aim at a sensitivity of {target(found)}. Accuracy and the table "
        f"of diagnoses take the model's likeliest answer for each {one}, so they can differ. PPV "
        "and NPV are the positive and negative predictive values."
    )
    if found["left_out"]:
        others = in_units(found["left_out"], found)
        yield Note(f"Left out: {others} with a diagnosis that is neither positive nor negative.")
    yield Table(
        "screening",
        ["Screening for", "Positive", "Negative", *cells],
        [
            [
                diseases(report),
                *(count(found[k], found) for k in ("positive", "negative")),
                *cells.values(),
            ]
        ],
        shown=False,
    )


def screening_errors(found: Report | None) -> dict[str, Count]:
    if not found or found["missed"] is None or not found["positive"] + found["negative"]:
        return {}
    errors = {"Missed": ("missed", "positive"), "False alarms": ("false_alarms", "negative")}
    return {
        title: Count(found[key], f"of {in_units(found[among], found)}", found["estimated"])
        for title, (key, among) in errors.items()
    }


def screening_rates(found: Report | None) -> dict[str, Score]:
    if not found:
        return {}
    ill, well = found["positive"], found["negative"]
    flagged = 0 if found["missed"] is None else ill - found["missed"] + found["false_alarms"]
    return {
        "Sensitivity": share(found, "sensitivity", ill),
        "Specificity": share(found, "specificity", well),
        "PPV": share(found, "ppv", flagged),
        "NPV": share(found, "npv", ill + well - flagged),
    }


def each_diagnosis(classes: Report, scores: Report, learnt: Sequence[str]) -> Blocks:
    estimated = scores["estimated"]

    def row(name: str, found: Report) -> list[Cell]:
        def rate(key: str, right: str, wrong: str) -> Score:
            among = found[right] + found[wrong]
            return share(found, key, among, f"{'about ' * estimated}{found[right]:,} of {among:,}")

        others = found["true_negatives"] + found["false_positives"]
        return [
            name,
            count(found["n"], scores),
            rate("sensitivity", "true_positives", "false_negatives"),
            rate("specificity", "true_negatives", "false_positives"),
            rate("ppv", "true_positives", "false_positives"),
            rate("npv", "true_negatives", "false_negatives"),
            *([] if estimated else [share(found, "auroc", min(found["n"], others))]),
        ]

    absent = [name for name, found in classes.items() if not found["n"] + found["false_positives"]]
    titles = ["Sensitivity", "Specificity", "PPV", "NPV", *["AUROC"] * (not estimated)]
    nobody = "Few or no test patients" if estimated else "No test case"
    yield Heading("Each diagnosis")
    yield Table(
        "diagnoses",
        ["Diagnosis", f"Test {counts_what(scores)}", *titles],
        [row(name, found) for name, found in classes.items() if name not in absent],
    )
    yield Note(
        "Each diagnosis against all the others, with 95% confidence intervals. The positive and "
        "negative predictive values (PPV, NPV) hold only where the diagnosis is as common as here."
        + (f" {nobody} here had, or got the answer, {listed(absent, 'or')}." if absent else "")
    )
    if unknown := [name for name, found in classes.items() if found["n"] and name not in learnt]:
        yield Notice(
            "warning",
            f"The model has not been taught {listed(unknown)}, so it gets every such case wrong.",
        )


def confusion(table: Report, scores: Report) -> Blocks:
    answers = list(dict.fromkeys([*table, *(answer for row in table.values() for answer in row)]))
    counts = {truth: [row.get(answer, 0) for answer in answers] for truth, row in table.items()}
    yield Heading("What it mistakes for what")
    what = counts_what(scores).capitalize()
    chart = count_grid(counts, answers, "True diagnosis", "The model's answer", what)
    yield Chart("The confusion matrix", chart)
    yield Note(
        "Right answers lie on the diagonal. The darker a square, the larger its share of its row."
        + " All are estimates, and those off the diagonal are the roughest." * scores["estimated"]
    )
    rows = [[truth, *row] for truth, row in counts.items()]
    yield Table("confusion", ["True diagnosis", *answers], rows, shown=False)


def roc_and_calibration(details: Report, scores: Report) -> Blocks:
    if scores["estimated"] and details["reliability"]:
        yield from _calibration(details, scores)
        yield Note(NOT_TALLIED)
    elif scores["estimated"]:
        yield Note(
            f"{NOT_TALLIED} A calibration curve is only for all hospitals together at the end of a "
            "run, and needs many patients."
        )
    elif score(scores, "accuracy").unsure:
        yield Notice("info", "The test set is too small for ROC and calibration curves.")
    else:
        yield Columns([list(_roc(details["classes"])), list(_calibration(details, scores))])


def _roc(classes: Report) -> Blocks:
    def enough(found: Report) -> bool:
        others = found["true_negatives"] + found["false_positives"]
        return bool(found["roc"]) and min(found["n"], others) >= _FEWEST_FOR_ROC

    curves = {name: found["roc"] for name, found in classes.items() if enough(found)}
    yield Heading("ROC curves")
    if curves:
        yield Chart("An ROC curve for each diagnosis", roc_curves(curves))
        yield Note("The nearer a curve comes to the top left, the better. The diagonal is chance.")
    if few := [name for name, found in classes.items() if found["n"] and name not in curves]:
        yield Notice(
            "info",
            f"Too few cases to plot {listed(few)}. A curve needs {_FEWEST_FOR_ROC} cases with the "
            f"diagnosis and {_FEWEST_FOR_ROC} without.",
        )


def _calibration(details: Report, scores: Report) -> Blocks:
    bins = [each for each in details["reliability"] if each["n"] >= _FEWEST_IN_BIN]
    yield Heading("Can its confidence be trusted?")
    if not bins:
        yield Notice("info", "Too few cases to tell.")
        return
    yield Chart("The calibration curve", calibration_curve(bins))
    hidden = len(bins) < len(details["reliability"])
    yield Note(
        "Each dot is a group of cases with like confidence. Below the diagonal the model is surer "
        f"than it should be. Over all test cases, the mean gap is {'about ' * scores['estimated']}"
        f"{100 * scores['calibration_error']:.1f} points. These probabilities are not weighted by "
        "how common each diagnosis is at a hospital."
        + (f" Groups of under {_FEWEST_IN_BIN} cases are not plotted." if hidden else "")
        + " Groups that could be mere noise are left out." * scores["estimated"]
    )
