"""The plain sentences on how well the model works and what got worse.

Each repeats numbers of the report.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from dashboard.blocks import Score
from dashboard.reading import (
    FEWEST_CASES,
    changes,
    earlier,
    has_returns,
    is_alone,
    joined,
    own_stage,
    own_turn,
    rare,
    score,
    swinging,
    task_of,
)
from dashboard.views import answers
from dashboard.wording import (
    BY_IMAGE,
    TITLES,
    TOO_SMALL,
    amount,
    counted,
    diseases,
    errors_among,
    in_cases,
    in_sentence,
    in_units,
    listed,
    spoken,
    target,
)
from server.reporting.reports import Report
from server.reporting.wording import about, headline_of, is_estimated, lowest_sites

_AGAINST_BASELINE = {
    "better": "better, by more than chance",
    "worse": "worse, by more than chance",
}
_HAD_A_TURN = "that have had their turn"
_MOST_TOLD = 3
_VERDICTS = {
    "worse": " That is more than chance.",
    "noise": " That could be chance.",
    None: " The test set is too small to tell whether that is chance.",
    "untested": "",
}


def how_well(report: Report, scores: Report) -> Iterator[str]:
    cases = in_cases(scores["n"], scores, "test case") + (
        f", {BY_IMAGE}" * scores["split_by_image"]
    )
    who = _subject(report)
    if scores.get("dice") is not None:
        dice = spoken(score(scores, "dice"))
        yield f"On {cases}, the outlines of {who} overlap the true ones with a Dice of {dice}."
    if scores.get("false_alarm_rate"):
        alarms = spoken(score(scores, "false_alarm_rate"))
        yield f"Where a structure is absent, {who} still draws it in {alarms} of cases."
    yield from _lesions(scores, who)
    if scores.get("accuracy") is not None:
        yield from _within_hospitals(report, scores)
        yield f"{who.capitalize()} is right in {spoken(score(scores, 'accuracy'))} of {cases}."
        yield _against_baseline(scores, who)
    if "findings" in scores:
        yield from answers.on_findings(scores, who, cases)
    if "by_distance" in scores:
        yield from answers.on_grades(scores)


def _lesions(scores: Report, who: str) -> Iterator[str]:
    """Estimates are of patients, who cannot be added up over structures. The table has those."""
    rows = scores.get("structures", {}).values()
    if not rows or any(row["false_lesions"] is None for row in rows):
        return
    found, missed, false = (
        sum(row[key] for row in rows)
        for key in ("lesions_found", "lesions_missed", "false_lesions")
    )
    if found + missed:
        yield (
            f"{who.capitalize()} misses {missed:,} of {counted(found + missed, 'lesion')}, and "
            f"draws {counted(false, 'false one')}."
        )


def misses(report: Report, details: Report) -> Iterator[str]:
    who, positive = _subject(report), report["settings"]["positive"]
    if "confusion" not in details:
        return
    rows = [row for truth, row in details["confusion"].items() if truth in positive]
    if is_estimated(report):
        yield from _estimated_misses(report, details)
    elif cases := sum(n for row in rows for n in row.values()):
        missed = sum(n for row in rows for answer, n in row.items() if answer not in positive)
        right = sum(details["confusion"].get(name, {}).get(name, 0) for name in positive)
        swapped = cases - missed - right
        mixed = f", and takes {swapped:,} for another of these" if swapped else ""
        yield (
            f"By its likeliest answer, which accuracy counts, {who} misses {missed:,} of "
            f"{counted(cases, 'case')} of {diseases(report)}{mixed}."
        )
    else:
        yield from _most_missed(details, who)
    if (found := details["screening"]) and found["missed"] is not None:
        yield from _screened(report, found)


def _screened(report: Report, found: Report) -> Iterator[str]:
    start = f"Screening has a threshold of its own, set to aim at a sensitivity of {target(found)}."
    missed = f"{errors_among(found['missed'], found['positive'], found)} with {diseases(report)}"
    alarms = f"{found['false_alarms']:,} of {found['negative']:,}"
    if not found.get("estimated"):
        yield f"{start} It misses {missed}, and raises a false alarm for {alarms} without."
    elif found["positive"] and found["negative"]:
        alarms = errors_among(found["false_alarms"], found["negative"], found)
        yield (
            f"{start} It misses {missed}, a sensitivity of {spoken(score(found, 'sensitivity'))}, "
            f"and raises a false alarm for {alarms} without."
        )


def _estimated_misses(report: Report, details: Report) -> Iterator[str]:
    """Which wrong answer was given is a still rougher estimate, so every wrong one is a miss."""
    judged = {name: c for name, c in details["classes"].items() if c["n"] >= FEWEST_CASES}
    lowest = min((found["sensitivity"] for found in judged.values()), default=1)
    named = [name for name in judged if name in report["settings"]["positive"]]
    named = named or [name for name, c in judged.items() if c["sensitivity"] == lowest < 1]
    for name, found in ((name, judged[name]) for name in named):
        yield (
            f"By its likeliest answer, {_subject(report)} misses {about(found['false_negatives'])} "
            f"of {about(found['n'])} patients with {name}, a sensitivity of "
            f"{spoken(score(found, 'sensitivity'))}."
        )


def where_worst(report: Report) -> Iterator[str]:
    metric, sites = task_of(report).headline, report["stages"][-1]["sites"]
    scores = {name: score(sites[name], metric) for name in joined(report) if sites[name]["n"]}
    judged = [name for name, found in scores.items() if found.value is not None]
    if not task_of(report).site_means:
        judged = [name for name in judged if not scores[name].unsure]
    if lowest := judged and lowest_sites(report, judged):
        figure = spoken(scores[lowest[0]]) if len(lowest) == 1 else amount(scores[lowest[0]])
        among = "that can be judged" if len(judged) < len(joined(report)) else _HAD_A_TURN
        some = len(judged) < len(sites)
        what = f"Of the hospitals {among}, {in_sentence(metric)}" if some else TITLES[metric]
        scarce = dict.fromkeys(c for name in lowest for c in swinging(report, name))
        swing = f" A single case of {listed(scarce, 'or')} can swing it." if scarce else ""
        yield f"{what} is lowest at {listed(lowest)}: {figure}.{swing}"
    small = (name for name, s in scores.items() if s.unsure or s.note == TOO_SMALL)
    if few := [name for name in small if name not in judged]:
        sizes = (f"{name} ({in_units(sites[name]['units'], sites[name])})" for name in few)
        yield f"The test set is too small to judge at {listed(sizes)}."


def blind_spots(report: Report) -> Iterator[str]:
    """Failures that a good accuracy can hide."""
    flagged, missed = [], []
    for name in joined(report):
        scores = report["stages"][-1]["sites"][name]
        found = scores.get("screening")
        if found and found["false_alarms"] == found["negative"] > 0:
            flagged.append(f"{name} ({in_units(found['negative'], found)})")
        missed += [
            f"{label} at {name} ({in_cases(each['n'], scores)})"
            for label, each in scores.get("missed", {}).items()
            if each["missed"] == each["n"] >= FEWEST_CASES
        ]
    flags, fails = "flags everyone", "misses every test case"
    if is_estimated(report):
        flags, fails = "seems to flag nearly everyone", "seems to miss nearly every test case"
    if flagged:
        yield f"Screening {flags} without {diseases(report)} at {listed(flagged)}."
    if missed:
        yield f"{_subject(report).capitalize()} {fails} of {listed(missed)}."


def _subject(report: Report) -> str:
    return "a hospital's own model" if is_alone(report) else "the model"


def _within_hospitals(report: Report, scores: Report) -> Iterator[str]:
    balanced, area, constant = task_of(report).site_means
    who, judged = _subject(report), scores["sites_judged"]
    if not judged:
        yield "There are too few test cases for a balanced accuracy within a hospital."
        return
    if judged > 1:
        start = f"Within a hospital, on average over {judged} of them, {who}"
    elif "too_few" in scores:  # Only the scores of a single hospital have it.
        start = who.capitalize()
    else:
        start = f"At the one hospital that can be judged, {who}"
    auroc = "" if scores[area] is None else f", and an AUROC of {spoken(score(scores, area))}"
    yield f"{start} has a balanced accuracy of {spoken(score(scores, balanced))}{auroc}."
    floor = f"Always giving one answer would score {amount(Score(scores[constant]))}"
    yield f"{floor}. {_verdict(scores['against_baseline'][balanced], who)}"


def _against_baseline(scores: Report, who: str) -> str:
    overall, by_hospital = scores["majority_accuracy"], scores["site_majority_accuracy"]
    text = f"Always answering the commonest diagnosis would score {amount(Score(overall))}"
    if by_hospital > overall + 1e-9:
        text += f", or {amount(Score(by_hospital))} with each hospital's own commonest"
    return f"{text}. {_verdict(scores['against_baseline']['accuracy'], who)}"


def _verdict(test: Report, who: str) -> str:
    side = "higher" if test["difference"] > 0 else "lower"
    doubt = "the gap could be chance" if test["verdict"] else "on too small a test set to judge"
    verdict = _AGAINST_BASELINE.get(test["verdict"], f"{side}, but {doubt}")
    same = abs(test["difference"]) < 1e-9
    return f"Against that, {who} scores {'the same' if same else verdict}."


def _most_missed(details: Report, who: str) -> Iterator[str]:
    judged = {name: c for name, c in details["classes"].items() if c["n"] >= FEWEST_CASES}
    lowest = min((found["sensitivity"] for found in judged.values()), default=1)
    if len(judged) > 1 and lowest < 1:
        worst = (
            f"{name} ({found['false_negatives']:,} of {counted(found['n'], 'case')})"
            for name, found in judged.items()
            if found["sensitivity"] == lowest
        )
        start = f"Rare diagnoses aside, {who}" if rare(details) else who.capitalize()
        yield f"{start} misses the largest share of {listed(worst)}."


class _Setback(NamedTuple):
    hospital: str
    what: str
    figures: str
    verdict: str | None
    size: float
    grave: bool = False
    """More cases of a diagnosis in the setting `positive` are missed."""


def who_got_worse(report: Report) -> Iterator[str]:
    """What fell at a hospital between its own turn and now.

    A fall is told whether or not it could be chance: too few patients prove no safety.
    """
    last = report["stages"][-1]["sites"]
    seen = [n for n in earlier(report) if last[n]["n"] and changes(report, n, "since_joining")]
    if untested := [name for name in earlier(report) if name not in seen]:
        what = "estimate" if is_estimated(report) else "test"
        yield f"The latest model has no {what} at {listed(untested)}, so it may be worse there."
    found = [s for name in seen for of in (_scores, _classes, _screening) for s in of(report, name)]
    yield from _told(found, own_turn(report))
    if spared := [name for name in seen if name not in {each.hospital for each in found}]:
        turn = f"its {own_turn(report)}" if len(spared) == 1 else f"their {own_turn(report)}s"
        if is_estimated(report):
            yield f"At {listed(spared)}, no estimate fell since {turn}. That can hide a real fall."
        else:
            yield f"At {listed(spared)}, {task_of(report).words.spared} than just after {turn}."


def below_best(report: Report) -> Iterator[str]:
    """A hospital that comes back can lose much, and still stand above its first turn."""
    metric, fallen = headline_of(report), []
    for name in joined(report) if has_returns(report) else ():
        best = report["details"]["sites"][name]["history"]["best"].get(metric)
        now = score(report["stages"][-1]["sites"][name], metric)
        if best and (then := amount(Score(best["score"]))) != amount(now) and not now.unsure:
            fallen.append(f"{name} ({amount(now)} against {then} after turn {best['stage']})")
    if fallen:
        yield (
            f"{TITLES[metric]} is below its best at {listed(fallen, most=30)}. The best of several "
            "turns tends to be too high by luck."
        )


def _told(found: list[_Setback], own: str) -> Iterator[str]:
    """With their figures: all grave ones, and the weightiest kinds. Of the rest, only where."""
    kinds = defaultdict(list)
    for each in sorted(found, key=lambda s: (not s.grave, s.verdict != "worse", -s.size)):
        kinds[each.what, each.verdict].append(each)
    most = max(_MOST_TOLD, sum(group[0].grave for group in kinds.values()) + 1)
    for (what, verdict), group in list(kinds.items())[:most]:
        places = listed((f"{s.hospital} ({s.figures})" for s in group), most=30)
        turn = f"their own {own}s" if group[1:] else f"its own {own}"
        yield f"Since {turn}, {what} at {places}.{_VERDICTS[verdict]}"
    rest = [each for group in list(kinds.values())[most:] for each in group]
    for sure, words in ((True, "by more than chance"), (False, "by what may be chance")):
        if at := dict.fromkeys(s.hospital for s in rest if (s.verdict == "worse") == sure):
            yield f"Other figures got worse {words} at {listed(at, most=30)}."


def _scores(report: Report, name: str) -> Iterator[_Setback]:
    since = changes(report, name, "since_joining")
    for key in task_of(report).judged:
        if _fell(found := since[key]):
            yield _Setback(name, f"{in_sentence(key)} fell", _from_to(found), *_weight(found))
    before, after = (
        stage["sites"][name].get("false_alarm_rate")
        for stage in (own_stage(report, name), report["stages"][-1])
    )
    if before is not None and after is not None and after > before:
        figures = _from_to({"before": before, "after": after})
        yield _Setback(name, "false outlines rose", figures, "untested", after - before)


def _classes(report: Report, name: str) -> Iterator[_Setback]:
    classes = changes(report, name, "since_joining", "class_changes")
    what = in_sentence(task_of(report).rows.scores[0])
    for label, found in classes.items():
        grave = label in report["settings"]["positive"]
        if _fell(found) and "missed" in found:
            figures = _rise(found["missed"], counted(found["missed"]["of"], "case"))
            yield _Setback(name, f"misses of {label} rose", figures, *_weight(found), grave)
        elif _fell(found) and len(classes) > 1:  # A sole structure's Dice is the overall one.
            fell = f"the {what} of {label} fell"
            yield _Setback(name, fell, _from_to(found), *_weight(found), grave)


def _screening(report: Report, name: str) -> Iterator[_Setback]:
    since = changes(report, name, "since_joining")
    errors = {"sensitivity": f"misses of {diseases(report)}", "specificity": "false alarms"}
    for key, error in errors.items():
        if (found := since.get(f"patient_{key}")) and _fell(found):
            what, figures = f"screening's {key} fell", _from_to(found)
            if missed := found.get("missed"):
                among = in_units(missed["of"], report["details"]["sites"][name]["screening"])
                what, figures = f"screening's {error} rose", _rise(missed, among)
            yield _Setback(name, what, figures, *_weight(found), grave=key == "sensitivity")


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
