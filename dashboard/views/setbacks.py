"""The sentences on what fell at a hospital between its own turn and now.

A fall is told whether or not it could be chance: too few patients prove no safety.
"""

from collections.abc import Iterator
from typing import NamedTuple

from dashboard.blocks import Score
from dashboard.reading import changes, earlier, own_stage
from dashboard.wording import JUDGED, amount, counted, diseases, in_sentence, in_units, listed
from server.reports import Report

_MOST_TOLD = 3
_VERDICTS = {
    "worse": " That is more than chance.",
    "noise": " That could be chance.",
    None: " The test set is too small to tell whether that is chance.",
}
_SPARED = {
    "classification": "no diagnosis is missed in more test cases",
    "segmentation": "no structure has a lower Dice",
}


class Setback(NamedTuple):
    hospital: str
    what: str
    change: str
    verdict: str | None
    """Or "untested", for a figure that the report makes no test of."""
    size: float
    grave: bool = False
    """More cases of a diagnosis in the setting `positive` are missed."""


def who_got_worse(report: Report) -> Iterator[str]:
    names = earlier(report)
    tested = [name for name in names if _was_tested(report, name)]
    if untested := [name for name in names if name not in tested]:
        yield f"The latest model has no test at {listed(untested)}, so it may be worse there."
    found = sorted(setbacks(report), key=lambda s: (not s.grave, s.verdict != "worse", -s.size))
    told = found[: max(_MOST_TOLD, sum(each.grave for each in found))]
    for each in told:
        verdict = _VERDICTS.get(each.verdict, "")
        yield f"Since the turn of {each.hospital}, {each.what} there {each.change}.{verdict}"
    rest = found[len(told) :]
    for sure, words in ((True, "by more than chance"), (False, "by what may be chance")):
        if at := dict.fromkeys(s.hospital for s in rest if (s.verdict == "worse") == sure):
            yield f"Other figures got worse {words} at {listed(at, most=30)}."
    if spared := [name for name in tested if name not in {each.hospital for each in found}]:
        turn = "its turn" if len(spared) == 1 else "their turns"
        yield f"At {listed(spared)}, {_SPARED[report['task']]} than just after {turn}."


def setbacks(report: Report) -> Iterator[Setback]:
    for name in earlier(report):
        if _was_tested(report, name):
            yield from _of_scores(report, name)
            yield from _of_classes(report, name)
            yield from _of_screening(report, name)


def _was_tested(report: Report, name: str) -> bool:
    return bool(changes(report, name, "since_joining") and report["stages"][-1]["sites"][name]["n"])


def _of_scores(report: Report, name: str) -> Iterator[Setback]:
    since = changes(report, name, "since_joining")
    for key in JUDGED[report["task"]]:
        if _fell(found := since[key]):
            yield Setback(name, in_sentence(key), _from_to(found), *_weight(found))
    before, after = (
        stage["sites"][name].get("false_alarm_rate")
        for stage in (own_stage(report, name), report["stages"][-1])
    )
    if before is not None and after is not None and after > before:
        change = f"rose from {amount(Score(before))} to {amount(Score(after))}"
        yield Setback(name, "false outlines", change, "untested", after - before)


def _of_classes(report: Report, name: str) -> Iterator[Setback]:
    for label, found in changes(report, name, "since_joining", "class_changes").items():
        if not _fell(found):
            continue
        if report["task"] == "segmentation":
            yield Setback(name, f"the Dice of {label}", _from_to(found), *_weight(found))
        else:
            change = _rise(found["missed"], counted(found["missed"]["of"], "case"))
            grave = label in report["settings"]["positive"]
            yield Setback(name, f"misses of {label}", change, *_weight(found), grave)


def _of_screening(report: Report, name: str) -> Iterator[Setback]:
    since = changes(report, name, "since_joining")
    for key in ("patient_sensitivity", "patient_specificity"):
        if (found := since.get(key)) and _fell(found):
            grave = key == "patient_sensitivity"
            what = (
                f"screening's misses of {diseases(report)}" if grave else "screening's false alarms"
            )
            among = in_units(found["missed"]["of"], report["details"]["sites"][name]["screening"])
            yield Setback(name, what, _rise(found["missed"], among), *_weight(found), grave)


def _fell(found: Report) -> bool:
    return bool((found["difference"] or 0) < -1e-9)


def _weight(found: Report) -> tuple[str | None, float]:
    return found["verdict"], -found["difference"]


def _from_to(found: Report) -> str:
    return f"fell from {amount(Score(found['before']))} to {amount(Score(found['after']))}"


def _rise(missed: Report, among: str) -> str:
    """Those who count as negative become more when the model learns their diagnosis."""
    then = missed.get("of_before", missed["of"])
    before = f"{missed['before']:,}" + f" of {then:,}" * (then != missed["of"])
    return f"rose from {before} to {missed['after']:,} of {among}"
