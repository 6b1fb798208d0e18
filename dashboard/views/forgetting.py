"""Whether the model got worse at a hospital as later ones taught it."""

from collections.abc import Iterator

from dashboard.blocks import Blocks, Cell, Chart, Heading, Note, Notice, Score, Sentences, Table
from dashboard.charts.grids import Square, grid
from dashboard.reading import (
    after_each_turn,
    before_and_after,
    change_table,
    changes,
    counts_before_and_after,
    earlier,
    hospitals,
    is_alone,
    is_joint,
    joined,
    own_stage,
    task_of,
    turn_labels,
    turn_names,
    unplottable,
)
from dashboard.views import findings
from dashboard.wording import (
    CHANCE,
    MEANINGS,
    SCREENING,
    TITLES,
    TOO_SMALL,
    amount,
    in_sentence,
    labelled,
    listed,
    not_plotted,
    spoken,
)
from fedsim.tasks import METRICS
from server.reporting.hospitals import FORGETTING
from server.reporting.reports import Report, first_turn
from server.reporting.wording import headline_of, is_estimated


def summary(report: Report) -> Blocks:
    if verdicts := list(findings.who_got_worse(report)):
        yield Sentences([*verdicts, *_on_average(report)])
    elif is_joint(report):
        yield Notice("info", "All hospitals trained together, so no later one could do harm.")
    else:
        yield Notice("info", "Only one hospital has had a turn, so there is nothing to compare.")
    yield Note(
        "Each hospital has a model of its own, which later hospitals do not teach. Its scores can "
        "still move, because all hospitals share one calibration."
        if is_alone(report)
        else "A model that learns at a new hospital can lose what it learnt at earlier ones. This "
        "is called forgetting."
    )
    yield Heading("Turn by turn")


def _on_average(report: Report) -> Iterator[str]:
    if (lost := report["summary"].get(FORGETTING)) is not None:
        side = "below" if lost > 0 else "above"
        gap = f"{100 * abs(lost):.1f} points {side}" if round(100 * lost, 1) else "level with"
        yield (
            f"On average, the {in_sentence(headline_of(report))} of the earlier hospitals that can "
            f"be judged ended {gap} their best before the last turn."
            + " The best of several estimates tends to be too high."
            * is_estimated(report)
        )


def since_joining(report: Report) -> Blocks:
    if not earlier(report):
        return
    yield Heading(labelled("From each hospital's own turn to now", report))
    rows = ([hospital, *_since(report, name)] for name, hospital in hospitals(report).items())
    yield change_table(report, "forgetting", "after its turn", "now", rows)
    yield Note(f"{CHANCE} Among many changes, a few are called better or worse by luck alone.")
    yield from _by_class(report)


def turn_by_turn(report: Report, metric: str) -> Blocks:
    turns = turn_labels(report)[: len(report["stages"])]
    scores = {name: after_each_turn(report, name, metric) for name in report["order"]}
    squares = [
        Square(
            name,
            turns[index],
            found.value,
            amount(found),
            spoken(found),
            small=index + 1 < first_turn(report, name),
        )
        for name, row in scores.items()
        for index, found in enumerate(row)
        if found.value is not None and not found.unsure
    ]
    title = TITLES[metric]
    if squares:
        legend = ".0%" if METRICS[metric].is_share else ".2f"
        chart = grid(
            squares, "Tested at", "After the turn of", labelled(title, report), legend, turns
        )
        yield Chart(f"{title} at each hospital after each turn", chart)
        reading = "Read a row from left to right: it is one hospital as time passes. "
        if any(square.small for square in squares):
            reading += "Small boxes are from before that hospital's turn. "
        yield Note(("" if is_joint(report) else reading) + MEANINGS[metric])
        yield from _short_of_best(squares, turns[-1], metric, is_estimated(report))
    if unsure := unplottable(report, metric):
        yield Notice("info", not_plotted(unsure))
    names = ["all"] if is_joint(report) else turn_names(report)[: len(turns)]
    header = ["Tested at", *(f"{title} after {name}" for name in names)]
    rows: list[list[Cell]] = [[name, *row] for name, row in scores.items()]
    yield Table("turns", header, rows, shown=False)


def _short_of_best(squares: list[Square], last_turn: str, metric: str, estimated: bool) -> Blocks:
    """Read off the very squares that are drawn, so that the words cannot contradict them."""
    pick, short = min if METRICS[metric].lower_is_better else max, []
    for end in (square for square in squares if square.column == last_turn and not square.small):
        row = (square for square in squares if square.row == end.row and not square.small)
        if (best := pick(row, key=lambda square: square.shade)).text != end.text:
            short.append(f"{end.row} ({end.text} against {best.text})")
    if short:
        start = "By these estimates, now" if estimated else "Now"
        yield Sentences(
            [f"{start} short of the best since its own turn: {listed(short, most=30)}."]
        )


def _since(report: Report, name: str) -> list[Cell]:
    main, last = headline_of(report), report["stages"][-1]["sites"][name]
    if last["n"] and (found := changes(report, name, "since_joining")):
        return before_and_after(report, found)
    blanks: list[Cell] = [None] * (len(task_of(report).judged) - 1)
    if name not in joined(report):
        return [None, None, Score(None, note="it has not had its turn"), *blanks]
    reason = "not tested since" if name in earlier(report) else "no turn has followed its own"
    if last["estimated"] and name in earlier(report):
        reason = TOO_SMALL
    then = own_stage(report, name)["sites"][name]
    return [Score(then[main]), Score(last[main]), Score(None, note=reason), *blanks]


def _by_class(report: Report) -> Blocks:
    task, rows = task_of(report), []
    for name, hospital in hospitals(report).items():
        since = changes(report, name, "since_joining")
        classes = changes(report, name, "since_joining", "class_changes")
        found = [(f"{TITLES[task.rows.scores[0]]}: {c}", f) for c, f in classes.items()]
        found += [(title, since[key]) for key, title in SCREENING.items() if since.get(key)]
        rows += [[hospital, title, *counts_before_and_after(each)] for title, each in found]
    if rows:
        yield Heading(f"The same for each {task.words.thing}")
        yield Table("each", ["Hospital", "Score", "After its turn", "Now", "Change"], rows)
