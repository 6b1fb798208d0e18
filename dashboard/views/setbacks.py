"""The sentences on what fell at a hospital between its own turn and now.

A fall is told whether or not it could be chance: too few patients prove no safety.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from dashboard.blocks import Score
from dashboard.reading import changes, earlier, own_stage
from dashboard.wording import JUDGED, amount, counted, diseases, in_sentence, in_units, listed
from server.reporting.reports import Report

_MOST_TOLD = 3
_VERDICTS = {
    "worse": " That is more than chance.",
    "noise": " That could be chance.",
    None: " The test set is too small to tell whether that is chance.",
    "untested": "",
}
_SPARED = {
    "classification": "no diagnosis is missed in more test cases",
    "segmentation": "no structure has a lower Dice",
}


class Setback(NamedTuple):
    hospital: str
    what: str
    figures: str
    verdict: str | None
    size: float
    grave: bool = False
    """More cases of a diagnosis in the setting `positive` are missed."""


def who_got_worse(report: Report) -> Iterator[str]:
    last = report["stages"][-1]["sites"]
    tested = [n for n in earlier(report) if last[n]["n"] and changes(report, n, "since_joining")]
    if untested := [name for name in earlier(report) if name not in tested]:
        yield f"The latest model has no test at {listed(untested)}, so it may be worse there."
    found = [
        s for name in tested for of in (_scores, _classes, _screening) for s in of(report, name)
    ]
    yield from _told(found)
    if spared := [name for name in tested if name not in {each.hospital for each in found}]:
        turn = "its turn" if len(spared) == 1 else "their turns"
        yield f"At {listed(spared)}, {_SPARED[report['task']]} than just after {turn}."


def _told(found: list[Setback]) -> Iterator[str]:
    """With their figures: all grave ones, and the weightiest kinds. Of the rest, only where."""
    kinds = defaultdict(list)
    for each in sorted(found, key=lambda s: (not s.grave, s.verdict != "worse", -s.size)):
        kinds[each.what, each.verdict].append(each)
    most = max(_MOST_TOLD, sum(group[0].grave for group in kinds.values()) + 1)
    for (what, verdict), group in list(kinds.items())[:most]:
        places = listed((f"{s.hospital} ({s.figures})" for s in group), most=30)
        turn = "their own turns" if group[1:] else "its own turn"
        yield f"Since {turn}, {what} at {places}.{_VERDICTS[verdict]}"
    rest = [each for group in list(kinds.values())[most:] for each in group]
    for sure, words in ((True, "by more than chance"), (False, "by what may be chance")):
        if at := dict.fromkeys(s.hospital for s in rest if (s.verdict == "worse") == sure):
            yield f"Other figures got worse {words} at {listed(at, most=30)}."


def _scores(report: Report, name: str) -> Iterator[Setback]:
    since = changes(report, name, "since_joining")
    for key in JUDGED[report["task"]]:
        if _fell(found := since[key]):
            yield Setback(name, f"{in_sentence(key)} fell", _from_to(found), *_weight(found))
    before, after = (
        stage["sites"][name].get("false_alarm_rate")
        for stage in (own_stage(report, name), report["stages"][-1])
    )
    if before is not None and after is not None and after > before:
        figures = _from_to({"before": before, "after": after})
        yield Setback(name, "false outlines rose", figures, "untested", after - before)


def _classes(report: Report, name: str) -> Iterator[Setback]:
    classes = changes(report, name, "since_joining", "class_changes")
    for label, found in classes.items():
        if _fell(found) and report["task"] == "classification":
            figures = _rise(found["missed"], counted(found["missed"]["of"], "case"))
            grave = label in report["settings"]["positive"]
            yield Setback(name, f"misses of {label} rose", figures, *_weight(found), grave)
        elif _fell(found) and len(classes) > 1:  # A sole structure's Dice is the overall one.
            yield Setback(name, f"the Dice of {label} fell", _from_to(found), *_weight(found))


def _screening(report: Report, name: str) -> Iterator[Setback]:
    since = changes(report, name, "since_joining")
    errors = {"sensitivity": f"misses of {diseases(report)}", "specificity": "false alarms"}
    for key, error in errors.items():
        if (found := since.get(f"patient_{key}")) and _fell(found):
            among = in_units(found["missed"]["of"], report["details"]["sites"][name]["screening"])
            what, figures = f"screening's {error} rose", _rise(found["missed"], among)
            yield Setback(name, what, figures, *_weight(found), grave=key == "sensitivity")


def _fell(found: Report) -> bool:
    return bool((found["difference"] or 0) < -1e-9)


def _weight(found: Report) -> tuple[str | None, float]:
    return found["verdict"], -found["difference"]


def _from_to(found: Report) -> str:
    then, now = (amount(Score(found[time])) for time in ("before", "after"))
    return f"by under 0.1 points, to {now}" if then == now else f"from {then} to {now}"


def _rise(missed: Report, among: str) -> str:
    """Those who count as negative become more when the model learns their diagnosis."""
    then = missed.get("of_before", missed["of"])
    before = f"{missed['before']:,}" + f" of {then:,}" * (then != missed["of"])
    return f"from {before} to {missed['after']:,} of {among}"
