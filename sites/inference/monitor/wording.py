"""What monitoring has found, in plain sentences and as a table for the terminal."""

from collections.abc import Iterator
from typing import NamedTuple

from fedsim.errors import first_few
from fedsim.hosting.console import new_table, plain_console, print_whole
from fedsim.metrics.intervals import Scores
from fedsim.statistics.drift import FALSE_ALARM_RATE, MOST_UNFAMILIAR
from fedsim.statistics.familiarity import THRESHOLD
from fedsim.tasks import METRICS, Task
from sites.inference.evaluate.verdict import in_points, left_out_sentences
from sites.inference.monitor.listing import Span
from sites.inference.trained import TrainedModel

_LOOKS = {
    "familiar": "These images still look like what the model knows",
    "unclear": "These images may differ from what the model knows, but that may be chance",
    "changed": "These images do not look like what the model knows",
    "unknown": "This model cannot confirm that these images look like what it knows",
}
_PERFORMS = {
    "worse": "The model does worse than in its tests",
    "better": "The model does better than in its tests",
    "noise": "There is no clear sign that the model does worse",
    None: "There are too few labelled patients to tell whether the model does worse",
}
_SHORT = {
    "familiar": "familiar",
    "changed": "CHANGED",
    "too_few": "too few",
    "unknown": "cannot tell",
    "worse": "WORSE",
    "noise": "no clear change",
    None: "too few",
}


class Doubts(NamedTuple):
    unnamed: bool
    """Whether any image lacks a patient id."""
    has_labels: bool
    pooled: bool
    """Whether labels are held against all the model's sites together."""
    unchecked: list[str]
    assumed: list[str]


def title(span: Span | None) -> str:
    if span is None:
        return "Undated"
    first, last = span
    if (first[5:], last[5:]) == ("01", "12"):
        first, last = first[:4], last[:4]
    return first if first == last else f"{first} to {last}"


def sentences(period: Scores, task: Task, floor: int) -> Scores:
    looks, performance = period["looks"], period["performance"]
    if looks["verdict"] == "too_few":
        return {"looks": f"Too few to judge: that takes {floor} patients.", "performance": None}
    return {
        "looks": _looks(looks),
        "performance": performance and " ".join(_performance(performance, task, floor)),
    }


def _looks(looks: Scores) -> str:
    text = _LOOKS[looks["verdict"]] + (f", as at {looks['like']}." if looks["like"] else ".")
    if (share := looks["unfamiliar"]) and (
        share > MOST_UNFAMILIAR or looks["verdict"] == "changed"
    ):
        text += f" One by one, {share:.0%} of them are flagged as unfamiliar."
    if looks["verdict"] == "changed":
        text += (
            " Look for another scanner, protocol or kind of patient, and test the model on "
            "labelled images before you rely on it."
        )
    return text


def _performance(change: Scores, task: Task, floor: int) -> Iterator[str]:
    where = change["against"] or "its own sites"
    if classes := change["classes"]:
        score = "mean " * (len(classes) > 1) + METRICS[task.rows.scores[0]].in_sentence
        difference = f", a difference of {in_points(change)}" if change["interval"] else ""
        yield (
            f"{_PERFORMS[change['verdict']]}: its {score} for {first_few(classes, 12)} is "
            f"{change['after']:.1%}, against {change['before']:.1%} at {where}{difference}."
        )
    else:
        yield (
            f"The labels cannot tell whether the model does worse: no {task.rows.noun.lower()} has "
            f"{floor} patients here and a test result at {where}."
        )
    if change["new_classes"]:
        yield f"It has not learnt {first_few(change['new_classes'], 12)}."


def cautions(model: TrainedModel, knows_sites: bool, doubts: Doubts) -> Iterator[str]:
    """They hold no count, as they are stored."""
    own = model.manifest
    if not knows_sites:
        yield _without_sites(model)
    elif not own.taught_patients:
        yield (
            "This export does not say how many patients taught it, so a small change is more "
            "easily missed. Export its run again."
        )
    if doubts.unnamed:
        yield (
            "Images without a patient id count as patients of their own, unless a study or a "
            "folder joins them. If a period has many images of few patients, false alarms can be "
            f"commoner than {FALSE_ALARM_RATE:.0%}."
        )
    if not doubts.has_labels:
        yield "No labelled case was scored, so nothing here says whether the answers are right."
        return
    if doubts.pooled:
        fix = "If the model learnt from your site, name it with --site."
        if not own.site_results:
            fix = "This export has no results for each site: export its run again."
        yield (
            "The labels are held against all the model's sites together, so a hospital with harder "
            f"cases can look worse although nothing has changed. {fix}"
        )
    if doubts.unchecked:
        yield (
            "This computer cannot recognise every image that the model learnt from at "
            f"{first_few(doubts.unchecked)}. If any are among these, it looks better than it is."
        )
    if doubts.assumed:
        yield (
            f"The labelled cases at {first_few(doubts.assumed)} are taken for those of the "
            "model's private run, and only those that it would have tested count. If all are new, "
            "give --cache the cache of that run, or the folder another name."
        )


def _without_sites(model: TrainedModel) -> str:
    if THRESHOLD not in model.model.tensors:
        return (
            "This model keeps nothing of how its sites' images look, so only labels can show a "
            "change. The default method does."
        )
    start = "This model keeps no mean of each site's images"
    end = "The default method keeps one."
    if model.settings.privacy.epsilon is not None:
        start = "A private model knows only roughly how its sites' images look"
        end = "For the full test, monitor the model that 'fedsim finish' makes of it."
    return (
        f"{start}. It sees a change only once clearly over {MOST_UNFAMILIAR:.0%} of the images are "
        f"flagged as unfamiliar, which another scanner need not bring. {end}"
    )


def print_watch(result: Scores) -> None:
    console, periods = plain_console(), result["periods"]
    labelled = bool(changes := [each["performance"] for each in periods if each["performance"]])
    titles = [
        "Images",
        "Patients",
        "Unfamiliar",
        "Looks",
        *["Here", "In tests", "Performs"] * labelled,
    ]
    print_whole(console, new_table(["Period"], titles, (_row(each, labelled) for each in periods)))
    if labelled:
        console.print(f"Here and in tests: the mean {METRICS[result['metric']].in_sentence}.")
    latest = [each for each in periods if each["first"] and each["looks"]["verdict"] != "too_few"]
    for each in periods:
        if each in latest[-1:] or each is periods[-1] or is_alarm(each):
            console.print(f"\n{each['title']}:", *filter(None, each["sentences"].values()))
    console.print()
    for sentence in (*result["cautions"], *left_out_sentences(result["left_out"])):
        console.print(sentence)
    tests = ["looks"] * any(each["looks"]["shift"] is not None for each in periods)
    tests += ["labels"] * any(change["against"] for change in changes)
    if tests:
        console.print(
            f"Where nothing has changed, the {' and the '.join(tests)} {'each ' * len(tests[1:])}"
            f"raise a false alarm in at most {result['false_alarm_rate']:.0%} of periods."
        )
    console.print("For research, not for diagnosis.")


def is_alarm(period: Scores) -> bool:
    worse = period["performance"] and period["performance"]["verdict"] == "worse"
    return bool(worse or period["looks"]["verdict"] == "changed")


def _row(period: Scores, labelled: bool) -> list[str]:
    looks, change = period["looks"], period["performance"]
    row = [period["title"], str(period["images"]), str(period["patients"])]
    row += [_percent(looks["unfamiliar"]), _SHORT.get(looks["verdict"], looks["verdict"])]
    if change:
        verdict = _SHORT.get(change["verdict"], change["verdict"])
        return [*row, _percent(change["after"]), _percent(change["before"]), verdict]
    return row + ["-", "-", "no labels"] * labelled


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"
