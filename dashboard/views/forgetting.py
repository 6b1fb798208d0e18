"""Whether the model got worse at a hospital as later ones taught it."""

from dashboard.blocks import Blocks, Cell, Chart, Heading, Note, Notice, Sentences, Table
from dashboard.charts.grids import Square, grid
from dashboard.colours import hospitals
from dashboard.reading import (
    changes,
    is_joint,
    main_metric,
    score,
    turn_labels,
    turns_since_joining,
)
from dashboard.views import findings
from dashboard.views.hospital import CHANCE, before_and_after
from dashboard.wording import MEANINGS, TITLES, amount, in_sentence, not_plotted, spoken
from server.reports import Report


def summary(report: Report) -> Blocks:
    if verdicts := list(findings.who_got_worse(report)):
        yield Sentences([*verdicts, *_on_average(report)])
    elif is_joint(report):
        yield Notice("info", "All hospitals trained together, so no later one could do harm.")
    else:
        yield Notice("info", "No hospital has been tested again since its own turn.")
    yield Note(
        "A model that learns at a new hospital can lose what it learnt at earlier ones. This is "
        "called forgetting."
    )
    yield Heading("Turn by turn")


def since_joining(report: Report) -> Blocks:
    since = {h: changes(report, name, "since_joining") for name, h in hospitals(report).items()}
    if not any(since.values()):
        return
    main, metrics = main_metric(report), findings.JUDGED[report["task"]]
    yield Heading("From each hospital's own turn to now")
    yield Table(
        "forgetting",
        ["Hospital", f"{TITLES[main]} after its turn", f"{TITLES[main]} now"]
        + [f"Change in {in_sentence(metric)}" for metric in metrics],
        [
            [hospital, *before_and_after(report, found)]
            for hospital, found in since.items()
            if found.get(main)
        ],
    )
    yield Note(f"{CHANCE} Among twenty such changes, expect one false verdict.")


def turn_by_turn(report: Report, metric: str) -> Blocks:
    labels, stages = turn_labels(report), report["stages"]
    scores = {n: [score(stage["sites"][n], metric) for stage in stages] for n in report["order"]}
    squares = [
        Square(
            name,
            labels[stage["site"]],
            found.value,
            amount(found),
            spoken(found),
            small=turns_since_joining(report, stage, name) < 0,
        )
        for name, row in scores.items()
        for stage, found in zip(stages, row, strict=True)
        if found.value is not None and not found.unsure
    ]
    title = TITLES[metric]
    if squares:
        legend = ".2f" if metric == "auroc" else ".0%"
        turns = [labels[stage["site"]] for stage in stages]
        chart = grid(squares, "Tested at", "After the turn of", title, legend, turns)
        yield Chart(f"{title} at each hospital after each turn", chart)
        reading = (
            "Read a row from left to right: it is one hospital as time passes. Small boxes are "
            "from before that hospital joined. "
        )
        yield Note(("" if is_joint(report) else reading) + MEANINGS[metric])
    if unsure := [name for name, row in scores.items() if row[-1].unsure]:
        yield Notice("info", not_plotted(unsure, metric))
    header = ["Tested at", *(f"{title} after {stage['site'] or 'all'}" for stage in stages)]
    rows: list[list[Cell]] = [[name, *row] for name, row in scores.items()]
    yield Table("turns", header, rows, shown=False)


def _on_average(report: Report) -> list[str]:
    lost = report["summary"]["forgetting"]
    if lost is None:
        return []
    if round(100 * lost, 1) == 0:
        return ["On average, the earlier hospitals ended level with their best since joining."]
    side = "below" if lost >= 0 else "above"
    return [
        f"On average, {in_sentence(main_metric(report))} at the earlier hospitals ended "
        f"{100 * abs(lost):.1f} points {side} the best that each had seen since joining."
    ]
