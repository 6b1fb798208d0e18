"""Whether the model's risks can be believed, and whether acting on them would do good."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from dashboard.blocks import Blocks, Cell, Chart, Heading, Note, Notice, Score, Sentences, Table
from dashboard.charts.risks import decision_curves, reliability_plots
from dashboard.reading import count
from dashboard.wording import diseases, listed
from server.reporting.reports import Report
from server.reporting.wording import answered

_CALIBRATION = ["With it", "Observed", "Expected", "Calibration-in-the-large", "Slope"]
_BENEFIT = (
    "Someone who acts from a risk of 10% accepts 9 false alarms for each true finding. Net benefit "
    "is the true findings less the false alarms at that rate, for each 100 tested. The model is of "
    "use where it lies above both acting on all and acting on none. That holds only where the "
    "diagnosis is as common as in this test set. Shading is the 95% confidence interval."
)
_MERGED = (
    "To protect patients, hospitals merge the scores of a few at a time, so it is not always known "
    "on which side of a threshold someone lies. The thin lines are the least and the most that the "
    "net benefit can then be. Clearly better means that those and the interval all lie above."
)


def worth(report: Report, scores: Report, details: Report) -> Blocks:
    if not (found := details["risks"]):
        return
    outcomes = _outcomes(report, details)
    judged = {title: each for title, each in outcomes.items() if each["calibration"]}
    yield Heading("Are its risks right?")
    if found["classes"] is None:
        yield Notice("info", f"This cannot be told. {found['undefined']['classes']}")
    elif not outcomes:
        yield Notice("info", "This takes a model that knows the diagnosis, and another.")
    if judged:
        yield from _calibration(judged, scores, answered(report))
    yield from _untold(outcomes, "calibration", "This cannot be told for")
    curves = {title: each["net_benefit"] for title, each in outcomes.items() if each["net_benefit"]}
    if rule := found["screening_rule"]:
        curves[f"{diseases(report)} (screening's own threshold)"] = rule
    if curves:
        yield from _benefit(report, curves, scores)
    yield from _untold(outcomes, "net_benefit", "There is no decision curve for")


def at_each_hospital(report: Report) -> Blocks:
    """For the chief outcome, as right risks over all can hide wrong ones at each."""
    rows = [
        [name, title, *_calibration_cells(each, report["stages"][-1]["sites"][name])]
        for name, details in report["details"]["sites"].items()
        for title, each in list(_outcomes(report, details).items())[:1]
        if each["calibration"] and report["settings"]["positive"]
    ]
    if rows and report["order"][1:]:
        yield Heading("Are its risks right at each hospital?")
        yield Table("calibrations", ["Hospital", "Risk of", *_CALIBRATION], rows)
        yield Note(
            "A hospital without a row has too few test cases to tell, or has not had its turn."
        )


def _outcomes(report: Report, details: Report) -> dict[str, Report]:
    """By title: the diseases that are screened for, or else every diagnosis that was tested."""
    found, positive = details["risks"] or {}, report["settings"]["positive"]
    outcomes, one = {}, answered(report)
    if (screening := found.get("screening")) and details["screening"]:
        unit = {"patients": "patient", f"{one}s": one}.get(details["screening"]["unit"])
        outcomes[f"{diseases(report)} (by {unit or 'patient where known'})"] = screening
    return outcomes | {
        f"{name} (by {one})": each
        for name, each in (found.get("classes") or {}).items()
        if (name in positive if positive else each["positive"])
        and each not in outcomes.values()  # As when each patient has one image.
    }


def _untold(outcomes: dict[str, Report], key: str, start: str) -> Blocks:
    reasons = {title: each["undefined"].get(key) for title, each in outcomes.items()}
    for reason in filter(None, dict.fromkeys(reasons.values())):
        titles = (title for title, own in reasons.items() if own == reason)
        yield Notice("info", f"{start} {listed(titles, 'or', most=30)}. {reason}")


def _calibration(outcomes: dict[str, Report], scores: Report, one: str) -> Blocks:
    fits = {title: each["calibration"] for title, each in outcomes.items()}
    if faults := list(_faults(fits)):
        yield Sentences(faults)
    groups = {title: fit["groups"] for title, fit in fits.items()}
    yield Chart("The observed share against the model's risk", reliability_plots(groups))
    rows = [[title, *_calibration_cells(each, scores)] for title, each in outcomes.items()]
    yield Table("calibration", ["Risk of", *_CALIBRATION], rows)
    yield Note(
        "A risk is the model's probability, adjusted to how common the diagnosis is among the "
        "hospital's training and validation cases. A patient's is that of their most suspicious "
        f"{one}. Each dot is a group with like risks, with its 95% confidence interval, and should "
        "lie on the diagonal. Calibration-in-the-large should be 0: below, risks are too high. The "
        "slope should be 1: below, they are too extreme. All are read from scores in bins. Where "
        "hospitals merged those, the slope comes out somewhat high, which its interval allows for."
    )


def _calibration_cells(found: Report, scores: Report) -> list[Cell]:
    fit, among = found["calibration"], found["positive"] + found["negative"]

    def fitted(key: str) -> Score:
        if fit[key] is None:
            return Score(None, note=fit["undefined"][key].rstrip("."))
        return Score(fit[key], fit["intervals"][key], unit="plain")

    observed = Score(fit["observed"], note=f"of {among:,}")
    cells = [observed, Score(fit["expected"]), fitted("intercept"), fitted("slope")]
    return [count(found["positive"], scores), *cells]


def _faults(fits: dict[str, Report]) -> Iterator[str]:
    kinds = {
        "intercept": (0, "too high on average", "too low on average"),
        "slope": (1, "too extreme", "too cautious"),
    }
    for key, (ideal, below, above) in kinds.items():
        spans = {title: span for title, fit in fits.items() if (span := fit["intervals"][key])}
        low = [title for title, (_, most) in spans.items() if most < ideal]
        high = [title for title, (least, _) in spans.items() if least > ideal]
        for words, titles in ((below, low), (above, high)):
            if titles:
                yield f"By more than chance, the risks of {listed(titles, most=30)} are {words}."


def _benefit(report: Report, curves: dict[str, list[Report]], scores: Report) -> Blocks:
    yield Heading("Would acting on it do good?")
    yield Sentences([_verdict(title, points) for title, points in curves.items()])
    yield Chart("Decision curves", decision_curves(curves))
    notes = [_BENEFIT]
    if any("between" in points[0] for points in curves.values()):
        notes.append(_MERGED)
    if any("between" not in points[0] for points in curves.values()):
        notes.append("Screening's own threshold flags the same people all along its curve.")
    if "too_few" not in scores:  # Only the scores of a single hospital have it.
        notes.append("Over several hospitals, merely telling them apart earns some of the benefit.")
    if scores["estimated"]:
        notes.append("It rests on estimated counts.")
    if not report["settings"]["positive"]:
        notes.append("The run names no disease to screen for, so each diagnosis has a curve.")
    yield Note(" ".join(notes))
    rows: list[list[Cell]] = [
        [
            *(title, point["threshold"], Score(point["model"], point["interval"])),
            *(*point.get("between", (None, None)), point["treat_all"], 0.0),
        ]
        for title, points in curves.items()
        for point in points
    ]
    header = ["Risk of", "Threshold", "Net benefit", "At least", "At most"]
    yield Table("benefit", [*header, "Acting on all", "Acting on none"], rows, shown=False)


def _verdict(title: str, points: Sequence[Report]) -> str:
    better, worse = (_spans(points, verdict) for verdict in ("better", "worse"))
    gain = f"clearly better than acting on all or on none at {better}"
    gain = gain if better else "not clearly better than acting on all or on none at any threshold"
    loss = f" It is clearly worse than one of those at {worse}." if worse else ""
    return f"For {title}, following the model is {gain}.{loss}"


def _spans(points: Sequence[Report], verdict: str) -> str:
    spans, found = [], 0
    for own, group in groupby(points, lambda point: point["verdict"]):
        if own == verdict:
            first, *rest = (f"{point['threshold']:.0%}" for point in group)
            spans.append(f"{first} to {rest[-1]}" if rest else first)
            found += 1 + len(rest)
    return f"{'thresholds' if found > 1 else 'a threshold'} of {listed(spans)}" if spans else ""
