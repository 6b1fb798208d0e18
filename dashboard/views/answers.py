"""What the model finds and misses where a case has several findings, or a grade."""

from collections.abc import Iterator

from dashboard.blocks import Blocks, Cell, Heading, Note, Notice, Score, Table
from dashboard.reading import count, counts_what, score, share
from dashboard.wording import MEANINGS, counted, in_cases, listed, spoken
from server.reporting.reports import Report
from server.reporting.wording import about

AUROC, PRECISION, KAPPA = "finding_auroc", "average_precision", "kappa"


def on_findings(scores: Report, who: str, cases: str) -> Iterator[str]:
    if not (judged := scores["findings_judged"]):
        yield f"There are too few test cases with and without any finding to judge {who}."
        return
    mean = f", as a mean over {len(judged)} findings" if judged[1:] else f" for {judged[0]}"
    yield (
        f"On {cases}, {who} has an AUROC of {spoken(score(scores, AUROC))}{mean}. Guessing would "
        "score 50%."
    )
    rows = {name: scores["findings"][name] for name in judged}
    lowest = min(row["sensitivity"] or 0 for row in rows.values())
    number = about if scores["estimated"] else "{:,}".format
    worst = [
        f"{name} ({number(row['false_negatives'])} of {in_cases(row['present'], scores)})"
        for name, row in rows.items()
        if row["false_negatives"] and row["sensitivity"] == lowest
    ]
    if worst:
        yield f"It misses {'the largest share of ' * len(judged[1:2])}{listed(worst)}."


def on_grades(scores: Report) -> Iterator[str]:
    if scores[KAPPA] is not None:
        yield (
            "Its agreement with the true grades, as weighted kappa, is "
            f"{spoken(score(scores, KAPPA))}, where 0 is chance and 1 is perfect."
        )
    if scores["by_distance"][2:]:
        far = sum(row["n"] for row in scores["by_distance"][2:])
        number = about(far) if scores["estimated"] else f"{far:,}"
        yield f"It is two or more grades off in {number} of {in_cases(scores['n'], scores)}."


def each_finding(scores: Report, learnt: list[str], known: list[str]) -> Blocks:
    """`learnt` are those of the model that answers here, and `known` those of the whole run."""
    estimated, findings = scores["estimated"], scores["findings"]

    def row(name: str, own: Report) -> list[Cell]:
        def rate(key: str, wrong: str, among: str) -> Score:
            right = f"{'about ' * estimated}{own[among] - own[wrong]:,} of {own[among]:,}"
            return share(own, key, own[among], right)

        fewest = min(own["present"], own["absent"])
        precision = share(own, PRECISION, fewest)
        return [
            *(name, count(own["present"], scores), count(own["absent"], scores)),
            *(share(own, AUROC, fewest), *[precision] * (not estimated)),
            rate("sensitivity", "false_negatives", "present"),
            rate("specificity", "false_positives", "absent"),
        ]

    what = counts_what(scores).capitalize()
    header = ["Finding", f"{what} with it", f"{what} without it", "AUROC"]
    header += [*["Average precision"] * (not estimated), "Sensitivity", "Specificity"]
    yield Heading("Each finding")
    yield Table("findings", header, [row(*each) for each in findings.items()])
    yield Note(
        "AUROC is how often a case with the finding scores higher than one without it from the "
        f"same hospital. {f'{MEANINGS[PRECISION]} ' * (not estimated)}Sensitivity and specificity "
        "count a finding as reported from a probability of 50%. A case in which it is unknown "
        "counts on neither side."
    )
    if unscored := [name for name in known if name not in findings]:
        few = "Few or no test patients here are" if estimated else "No test case here is"
        yield Notice(
            "info",
            f"{few} known to have or to lack {listed(unscored, 'or')}, so that has no score.",
        )
    if unlearnt := [n for n, own in findings.items() if own["present"] and n not in learnt]:
        yield Notice(
            "warning",
            f"The model has not been taught {listed(unlearnt)}, so it never reports that.",
        )


def by_distance(scores: Report) -> Blocks:
    def row(own: Report) -> list[Cell]:
        far, sides = own["distance"], (count(own[key], scores) for key in ("too_low", "too_high"))
        title = f"{counted(far, 'grade')} off" if far else "Right"
        return [title, count(own["n"], scores), *(sides if far else (None, None))]

    yield Heading("How far off its grades are")
    header = ["Answer", f"Test {counts_what(scores)}", "Too low", "Too high"]
    yield Table("distances", header, [*map(row, scores["by_distance"])])
    yield Note(MEANINGS[KAPPA])
