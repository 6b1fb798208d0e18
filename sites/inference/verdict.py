"""An evaluation in sentences and tables of plain text, for the terminal and the page alike."""

from collections.abc import Iterator
from typing import NamedTuple

from fedsim.errors import first_few
from fedsim.metrics.intervals import FEWEST_PATIENTS, Scores

_MAIN = {
    "classification": ("balanced_accuracy", "Balanced accuracy"),
    "segmentation": ("dice", "Dice"),
}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def findings(result: Scores) -> Iterator[str]:
    """What speaks for or against joining."""
    here, there = result["pooled"], result["model"]["results"]
    key, name = _MAIN[result["task"]]
    if here[key] is not None:
        own = "" if there[key] is None else f", against {there[key]:.1%} at the model's own sites"
        yield f"{name} on your cases is {_score(here, key, '%')}{own}."
        yield from _comparison(here["intervals"][key], there["intervals"][key])
    if here["unfamiliar"] is None:
        yield "This model cannot tell whether your images are unfamiliar to it."
    else:
        own = "" if there["unfamiliar"] is None else f", against {there['unfamiliar']:.1%} there"
        yield f"{_score(here, 'unfamiliar', '%')} of your images look unfamiliar to the model{own}."
    if new := result["new_classes"]:
        yield (
            f"The model has not learnt {first_few((f'{k} ({n})' for k, n in new.items()), 12)}, so "
            "it gets these cases wrong. Joining can teach it. If they are other names for "
            f"{first_few(result['model']['classes'], 12)}, give them as aliases in a "
            "federation.toml beside the site's folder."
        )


def cautions(result: Scores) -> Iterator[str]:
    model = result["model"]
    if taught := [site for site in result["sites"] if site in model["sites"]]:
        yield (
            f"The model learnt from {first_few(taught)}. If these are the same cases, the scores "
            "are inflated."
        )
    if model["synthetic"]:
        yield "The model learnt from synthetic images."
    if result["left_out"]:
        yield f"Left out: {', '.join(f'{n} {why}' for why, n in result['left_out'].items())}."
    if result["pooled"]["patients"] < FEWEST_PATIENTS:
        yield f"There are no intervals: they need {FEWEST_PATIENTS} patients."
    elif unnamed := result["without_patient_id"]:
        yield (
            f"There is no patient id for {unnamed} of the cases. If a patient has several, the "
            "intervals are too narrow."
        )


def tables(result: Scores) -> Iterator[Table]:
    here, there = result["pooled"], result["model"]["results"]
    if result["task"] == "segmentation":
        yield _structures(here["structures"], there["structures"])
    else:
        yield _classes(here["classes"], there["classes"])
        if here["screening"]:
            yield _screening(here["screening"], result["positive"])
        yield _answers(here["confusion"], result["model"]["classes"])
    if len(result["sites"]) > 1:
        key, name = _MAIN[result["task"]]
        rows = [
            [site, str(each["n"]), _score(each, key), _score(each, "unfamiliar")]
            for site, each in result["sites"].items()
        ]
        yield Table("Each of your sites, in %", ["Site", "Cases", name, "Unfamiliar"], rows)


def _comparison(here: list[float] | None, there: list[float] | None) -> Iterator[str]:
    if not (here and there):
        return
    if here[1] < there[0]:
        yield "It does clearly worse here. Joining trains a part of the model on your own images."
    elif here[0] > there[1]:
        yield "It does clearly better here."
    else:
        yield "The intervals here and there overlap, so these cases show no clear difference."


def _classes(here: Scores, there: Scores) -> Table:
    keys = ("sensitivity", "specificity")
    rows = [
        [
            *(name, str(each["n"]), *(_score(each, key) for key in keys)),
            " / ".join(_percent(there.get(name, {}).get(key)) for key in keys),
        ]
        for name, each in here.items()
    ]
    header = ["Class", "Cases", "Sensitivity", "Specificity", "At its own sites"]
    return Table("Each class against the rest, in %", header, rows)


def _structures(here: Scores, there: Scores) -> Table:
    rows = [
        [
            *(name, str(each["present"]), _score(each, "dice")),
            *(_percent(each["false_alarm_rate"]), _percent(there.get(name, {}).get("dice"))),
        ]
        for name, each in here.items()
    ]
    header = ["Structure", "Cases", "Dice", "False alarms", "Dice at its own sites"]
    return Table("Each structure, in %", header, rows)


def _screening(scores: Scores, positive: list[str]) -> Table:
    row = [
        f"{scores['missed']} of {scores['positive']}",
        f"{scores['false_alarms']} of {scores['negative']}",
        *(_score(scores, key) for key in ("sensitivity", "specificity")),
    ]
    return Table(
        f"Patients with {' or '.join(positive)}, flagged from the model's own threshold of "
        f"{scores['threshold']:.2g}",
        ["Missed", "False alarms", "Sensitivity in %", "Specificity in %"],
        [row],
    )


def _answers(confusion: dict[str, dict[str, int]], classes: list[str]) -> Table:
    answers = sorted(classes)
    rows = [[label, *(str(row.get(a, 0)) for a in answers)] for label, row in confusion.items()]
    return Table("What the model answered, in cases", ["Your label", *answers], rows)


def _score(scores: Scores, key: str, unit: str = "") -> str:
    interval = scores["intervals"].get(key)
    bounds = f" ({100 * interval[0]:.0f}-{100 * interval[1]:.0f})" if interval else ""
    return _percent(scores[key]) + unit + bounds


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}"
