"""Sentences that belong beside a run's scores, wherever they are shown."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedsim.errors import first_few
from fedsim.methods.registry import CAVEATS

_Report = Mapping[str, Any]


def caveats(report: _Report) -> list[str]:
    kinds = (on_method, on_split, on_fold, on_returns, on_copies, on_loops, on_negatives)
    return [sentence for kind in kinds for sentence in kind(report)]


def on_method(report: _Report) -> Iterator[str]:
    if report["method"] in CAVEATS:
        yield CAVEATS[report["method"]]


def on_split(report: _Report) -> Iterator[str]:
    unnamed = [
        f"{name} ({site['without_patient_id']} of {site['cases']} cases)"
        for name, site in report["sites"].items()
        if site["without_patient_id"]
    ]
    if report["settings"].get("split", {}).get("by") == "image":
        yield (
            "LEAKY: split by image, as split.by asks, so a patient can be in both training and "
            "test. That inflates scores, which serve only to compare with tables made that way."
        )
    elif unnamed:
        yield (
            f"Split by image: there is no patient id at {first_few(unnamed)}. If a patient has "
            "several of those cases, the scores there are inflated and their intervals too narrow."
        )


def on_fold(report: _Report) -> Iterator[str]:
    if fold := report["fold"]:
        yield (
            f"This is fold {fold['number']} of {fold['of']} of a cross-validation. Its scores "
            "are those of that fold's test cases alone."
        )


def on_returns(report: _Report) -> Iterator[str]:
    if again := [name for name in report["order"] if report.get("turns", []).count(name) > 1]:
        yield (
            f"More than one turn: {first_few(again)}. The model holds what each taught in its "
            "latest turn. Changes since a site's own turn are counted from its first."
        )


def on_copies(report: _Report) -> Iterator[str]:
    if report["copies"]:
        counts = ((name, site["left_out"].get("copies")) for name, site in report["sites"].items())
        where = first_few(f"{n} at {name}" for name, n in counts if n)
        yield (
            "Copies left out with their patients' other images, as the same picture is on "
            f"another side of the split: {where}."
        )


def on_loops(report: _Report) -> Iterator[str]:
    counts = [
        f"{site['loops']} at {name}" for name, site in report["sites"].items() if site["loops"]
    ]
    if counts:
        frame = report["settings"]["image"]["frame"]
        judged = "the mean of its frames" if frame == "mean" else f"its {frame} frame alone"
        yield f"A cine loop is judged by {judged}. Loops: {first_few(counts)}."


def on_negatives(report: _Report) -> Iterator[str]:
    if not (report["details"] and (positive := report["settings"]["positive"])):
        return
    negative = first_few(report["negative"], 20) or "no class so far"
    yield f"Counted as positive: {', '.join(positive)}."
    yield f"Counted as negative: {negative}."
    tested = {label for site in report["details"]["sites"].values() for label in site["confusion"]}
    if neither := sorted(tested - {*positive, *report["negative"]}):
        yield (
            f"The model has not learnt {first_few(neither, 20)}, so those test cases count as "
            "neither. Name such a class in the setting 'positive' or 'negative' to count it."
        )
