"""Which runs led to this model, what each changed, and whether an update did harm."""

from collections.abc import Iterator, Sequence
from datetime import date

from dashboard.blocks import Blocks, Cell, Count, Heading, Lead, Note, Score, Sentences, Table
from dashboard.reading import has_returns, hospitals, task_of
from dashboard.runs import Entry
from dashboard.wording import TITLES, WORSE, counted, listed
from server.reporting.reports import Report
from server.reporting.wording import has_noise, is_guarded

TITLE = "Where it comes from"


def history(report: Report, children: Sequence[Entry] = ()) -> Blocks:
    yield Lead(
        "When a hospital joins, leaves, brings new cases or erases a patient, a new run is made "
        "from the one before. The earlier run keeps its model."
    )
    if report["parent"]:
        yield Heading("From the first run to this one" if _is_whole(report) else "Up to this run")
        rows = [_ancestor(each, report["run"]) for each in report["lineage"]]
        yield Table("lineage", ["Run", "Made on", "What changed", "Check of the update"], rows)
        yield from _news(report)
        yield from _review(report)
    else:
        yield Sentences(["This run was not made from another."])
    if children:
        yield Heading("Made from this run")
        rows = [[each.run, what_changed(each.change), _check(each.change)] for each in children]
        yield Table("children", ["Run", "What changed", "Check of the update"], rows)
    yield from _turns(report)


def what_changed(change: Report | None) -> str:
    if not change:
        return "The first run."
    actions = {
        "join": f"{change['site']} joined.",
        "withdraw": f"{change['site']} withdrew.",
        "update": "Brought up to date.",
        "score": "Scored again.",
    }
    erased = listed(change.get("erased", ()), most=30)
    trained = listed(change["trained"], most=30)
    sentences = (
        actions.get(change["action"]),
        erased and f"Patient data was erased at {erased}.",
        f"Trained: {trained}." if trained else "No hospital trained.",
    )
    return " ".join(filter(None, sentences))


def _is_whole(report: Report) -> bool:
    return bool(report["lineage"][0]["created"])


def _ancestor(run: Report, shown: str) -> list[Cell]:
    name = run["run"] + " (this run)" * (run["run"] == shown)
    if not run["created"]:
        return [name, None, "It was deleted, so nothing earlier is known.", None]
    day = date.fromisoformat(run["created"][:10])
    return [name, f"{day.day} {day:%b %Y}", what_changed(run["change"]), _check(run["change"])]


def _check(change: Report | None) -> str | None:
    """A run that only erases or scores has the review of the update before it."""
    if not (change and (review := change.get("review"))):
        return None
    if review["worse"]:
        again = "" if change["action"] == "update" else " earlier"
        return f"{WORSE}{again}, at {listed(review['worse'], most=30)}."
    if change["action"] != "update":
        return None
    judged = [each for each in review["sites"].values() if each]
    if not judged:
        return "Too few patients to tell."
    among = " that could be judged" * (len(judged) < len(review["sites"]))
    clearly = " clearly" * any(each["deviation"] for each in judged)
    return f"No hospital{among}{clearly} lost more than {100 * review['margin']:g} points."


def _news(report: Report) -> Blocks:
    if news := report["change"]["news"]:
        kinds = {"new": "New", "changed": "Changed", "gone": "Gone", "waiting": "Not yet taught"}
        known = hospitals(report)
        rows = [[known.get(name, name), *map(own.get, kinds)] for name, own in news.items()]
        yield Heading("What this update found")
        yield Table("news", ["Hospital", *kinds.values()], rows)
        yield Note(
            "In cases. What was learnt from those that are gone stays in the model, unless their "
            "patient is erased. Cases wait to be taught until enough patients have the same "
            f"{task_of(report).words.thing}."
        )


def _review(report: Report) -> Blocks:
    if not (review := report["change"]["review"]):
        return
    known = hospitals(report)

    def cells(name: str, found: Report | None) -> list[Cell]:
        if not found:
            return [None, None, None, "too few patients to tell"]
        rough = "an estimate" * bool(found["deviation"])
        spared = "not clearly past the margin" if rough else "within the margin"
        verdict = "worse" if name in review["worse"] else spared
        ends = (Score(found[end], note=rough) for end in ("before", "after"))
        return [TITLES[found["metric"]], *ends, verdict]

    yield Heading("Did the latest update do harm?")
    rows = [[known.get(name, name), *cells(name, own)] for name, own in review["sites"].items()]
    yield Table("review", ["Hospital", "Score", "Before", "After", "Verdict"], rows)
    yield Note(
        "Each hospital tried both models on its validation cases, so that test cases decide "
        f"nothing. The margin is a loss of {100 * review['margin']:g} points. Those cases are "
        "often few, so chance can both hide a loss and feign one."
    )


def _turns(report: Report) -> Blocks:
    if not has_returns(report):
        return
    stages, known, words = report["stages"], hospitals(report), task_of(report).words
    columns: dict[str, list[Cell]] = {
        "Hospital": [known.get(stage["site"], "All together") for stage in stages],
        "Images up to": [stage["period"] for stage in stages],
        f"{'Patients' if has_noise(report) else 'Cases'} taught": [
            Count(stage["cases"], estimated=is_guarded(report)) for stage in stages
        ],
        f"New {words.things.lower()}": [", ".join(s["new_classes"]) or None for s in stages],
        "Added by run": [stage["added_by"] for stage in stages],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    rows = [[turn, *cells] for turn, cells in enumerate(zip(*columns.values(), strict=True), 1)]
    yield Heading("Every turn")
    if changed := list(_new_scanners(report)):
        yield Sentences(changed)
    yield Table("every-turn", ["Turn", *columns], rows)


def _new_scanners(report: Report) -> Iterator[str]:
    for name, kinds in report["stages"][-1]["training"].get("adapters", {}).items():
        if kinds > 1:
            yield (
                f"The images of {name} changed over time, as with a new scanner. The model keeps "
                f"{counted(kinds, 'kind')} of them apart."
            )
