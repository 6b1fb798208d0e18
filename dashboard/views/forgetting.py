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
    has_returns,
    hospitals,
    is_alone,
    is_joint,
    joined,
    moments,
    on_chance,
    own_stage,
    own_turn,
    task_of,
    time_title,
    unplottable,
)
from dashboard.views import findings
from dashboard.wording import (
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
        "still move, because all hospitals share one calibration"
        f"{', and when it brings further cases' * has_returns(report)}."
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
    turn = own_turn(report)
    yield Heading(labelled(f"From each hospital's own {turn} to now", report))
    rows = ([hospital, *_since(report, name)] for name, hospital in hospitals(report).items())
    yield change_table(report, "forgetting", f"after its {turn}", "now", rows)
    yield Note(
        f"{on_chance(report)} Among many changes, a few are called better or worse by luck alone."
    )
    yield from _by_class(report)


def turn_by_turn(report: Report, metric: str) -> Blocks:
    ends = {moment.label: moment.numbers[-1] for moment in moments(report) if moment.numbers}
    turns, every = list(ends), {n: after_each_turn(report, n, metric) for n in report["order"]}
    scores = {name: [row[number - 1] for number in ends.values()] for name, row in every.items()}
    squares = [
        Square(
            name,
            turns[index],
            found.value,
            amount(found),
            spoken(found),
            small=ends[turns[index]] < first_turn(report, name),
        )
        for name, row in scores.items()
        for index, found in enumerate(row)
        if found.value is not None and not found.unsure
    ]
    title = TITLES[metric]
    if squares:
        legend = ".0%" if METRICS[metric].is_share else ".2f"
        chart = grid(
            squares, "Tested at", time_title(report), labelled(title, report), legend, turns
        )
        yield Chart(f"{title} at each hospital after each turn", chart)
        reading = "Read a row from left to right: it is one hospital as time passes. "
        if any(square.small for square in squares):
            reading += f"Small boxes are from before that hospital's {own_turn(report)}. "
        yield Note(("" if is_joint(report) else reading) + MEANINGS[metric])
        yield from _short_of_best(report, squares, turns[-1], metric)
    if unsure := unplottable(report, metric):
        yield Notice("info", not_plotted(unsure))
    names = [
        turn.replace("\n", ", ") if has_returns(report) else turn.partition("\n")[0]
        for turn in turns
    ]
    names = ["all"] if names == ["All together"] else names
    header = ["Tested at", *(f"{title} after {name}" for name in names)]
    rows: list[list[Cell]] = [[name, *row] for name, row in scores.items()]
    yield Table("turns", header, rows, shown=False)


def _short_of_best(report: Report, squares: list[Square], last_turn: str, metric: str) -> Blocks:
    """Read off the very squares that are drawn, so that the words cannot contradict them."""
    pick, short = min if METRICS[metric].lower_is_better else max, []
    for end in (square for square in squares if square.column == last_turn and not square.small):
        row = (square for square in squares if square.row == end.row and not square.small)
        if (best := pick(row, key=lambda square: square.shade)).text != end.text:
            short.append(f"{end.row} ({end.text} against {best.text})")
    if short:
        start = "By these estimates, now" if is_estimated(report) else "Now"
        since = f"since its own {own_turn(report)}"
        yield Sentences([f"{start} short of the best {since}: {listed(short, most=30)}."])


def _since(report: Report, name: str) -> list[Cell]:
    main, last = headline_of(report), report["stages"][-1]["sites"][name]
    if last["n"] and (found := changes(report, name, "since_joining")):
        return before_and_after(report, found)
    blanks: list[Cell] = [None] * (len(task_of(report).judged) - 1)
    if name not in joined(report):
        return [None, None, Score(None, note="it has not had its turn"), *blanks]
    reason = "not tested since" if name in earlier(report) else "no turn has followed its own"
    if last["estimated"] and name in earlier(report) and report["stages"][-1]["scored"]:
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
        yield Table(
            "each", ["Hospital", "Score", f"After its {own_turn(report)}", "Now", "Change"], rows
        )
