"""The plain sentences that open a page. Each repeats numbers of the report."""

from collections.abc import Iterator

from dashboard.blocks import Score
from dashboard.reading import change, changes, is_joint, joined, main_metric, rare, score
from dashboard.wording import amount, counted, in_sentence, listed, spoken
from server.reports import Report

JUDGED = {"classification": ("accuracy", "balanced_accuracy"), "segmentation": ("dice",)}
"""The scores whose changes are tested against chance."""

_MOST_NAMED = 3


def how_well(scores: Report, task: str) -> Iterator[str]:
    cases = counted(scores["n"], "test case")
    if task == "segmentation":
        if scores["dice"] is not None:
            dice = spoken(score(scores, "dice"))
            yield f"On {cases}, the model's outlines overlap the true ones with a Dice of {dice}."
        if scores["false_alarm_rate"]:
            alarms = spoken(score(scores, "false_alarm_rate"))
            yield f"Where a structure is absent, the model still draws it in {alarms} of cases."
        return
    if scores["accuracy"] is None:
        return
    accuracy = score(scores, "accuracy")
    overall, by_hospital = scores["majority_accuracy"], scores["site_majority_accuracy"]
    yield f"The model is right in {spoken(accuracy)} of {cases}."
    text = f"Always answering the commonest diagnosis would score {amount(Score(overall))}"
    if by_hospital > overall:
        text += f", or {amount(Score(by_hospital))} with each hospital's own commonest"
    unclear = accuracy.interval and accuracy.interval[0] <= by_hospital
    yield text + (". By this score the model is not clearly better." if unclear else ".")


def misses(report: Report, details: Report) -> Iterator[str]:
    screening = details.get("screening")
    if screening and screening["missed"] is not None:
        diseases = listed(report["settings"]["positive"], "or")
        yield (
            f"In screening, the model misses {screening['missed']:,} of the "
            f"{counted(screening['positive'], 'patient')} whose diagnosis is {diseases}, and "
            f"raises a false alarm for {screening['false_alarms']:,} of the other "
            f"{screening['negative']:,}."
        )
        return
    judged = {
        name: found
        for name, found in details.get("classes", {}).items()
        if score(found, "sensitivity").interval and name not in rare(details)
    }
    if len(judged) > 1:
        name = min(judged, key=lambda name: judged[name]["sensitivity"])
        if missed := judged[name]["false_negatives"]:
            cases = counted(judged[name]["n"], "case")
            among = "Rare diagnoses aside, the" if rare(details) else "The"
            yield f"{among} model most often misses {name}: {missed:,} of {cases}."


def where_worst(report: Report) -> Iterator[str]:
    metric, sites = main_metric(report), report["stages"][-1]["sites"]
    scores = {name: score(sites[name], metric) for name in joined(report)}
    values = {name: found.value for name, found in scores.items() if found.value is not None}
    if len(set(values.values())) > 1:
        lowest = [name for name, value in values.items() if value == min(values.values())]
        figure = spoken(scores[lowest[0]]) if len(lowest) == 1 else amount(scores[lowest[0]])
        yield f"The model does worst at {listed(lowest)}, with {in_sentence(metric)} {figure}."


def who_got_worse(report: Report) -> Iterator[str]:
    since = {name: changes(report, name, "since_joining") for name in report["order"]}
    verdicts = {
        name: {key: found[key]["verdict"] for key in JUDGED[report["task"]] if found.get(key)}
        for name, found in since.items()
        if found
    }
    worse = {
        name: next(key for key in by_score if by_score[key] == "worse")
        for name, by_score in verdicts.items()
        if "worse" in by_score.values()
    }
    unknown = [name for name, by_score in verdicts.items() if not any(by_score.values())]
    earlier = [] if is_joint(report) else joined(report)[:-1]
    untested = [name for name in earlier if not since[name]]
    if untested:
        yield f"The latest model was not tested at {listed(untested)}, so it may be worse there."
    if unknown:
        yield f"There are too few test patients to tell whether it got worse at {listed(unknown)}."
    if len(worse) > _MOST_NAMED:
        yield f"As others joined, results got worse by more than chance at {listed(worse)}."
    elif worse:
        for name, key in worse.items():
            drop = spoken(change(since[name][key]) or Score(None))
            yield (
                f"As others joined, results got worse by more than chance at {name}: "
                f"{in_sentence(key)} changed by {drop}."
            )
    elif len(unknown) < len(verdicts):
        none = "No other hospital's" if untested or unknown else "No hospital's"
        yield f"{none} results got worse as others joined, beyond what chance could explain."
