"""An evaluation in sentences and tables of plain text, for the terminal and the page alike."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fedsim.errors import first_few
from fedsim.hosting.console import new_table, plain_console, print_whole
from fedsim.metrics.intervals import FEWEST_OF_A_CLASS, FEWEST_PATIENTS, Scores
from fedsim.metrics.screening import threshold_text
from fedsim.tasks import METRICS, TASKS, Rows
from sites.inference.prevalence import in_words

SEEN, NOT_FOR_BOTH = "trained or tuned on", "seen or not read by the other model"
"""Reasons in `left_out`."""
_VERDICTS = {
    "worse": "so it does worse here",
    "better": "so it does better here",
    "noise": "which may be chance",
}
_AGAINST = {
    "worse": "so this model does worse",
    "better": "so this model does better",
    "noise": "which may be chance",
}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def print_evaluation(result: Scores) -> None:
    console = plain_console()
    console.print(f"Scored: {size(result)}.")
    for sentence in (*findings(result), *cautions(result)):
        console.print(sentence)
    for title, header, rows in tables(result):
        console.print(f"\n{title}", style="bold")
        print_whole(console, new_table(header[:1], header[1:], rows))
    for further in TASKS[result["task"]].further(result["pooled"]):
        console.print(f"\n{further.note}", soft_wrap=False)
    brackets = "In brackets: 95% intervals. " * has_intervals(result)
    console.print(f"\n{brackets}For research, not for diagnosis.")


def findings(result: Scores) -> Iterator[str]:
    """What speaks for or against joining."""
    here, there = result["pooled"], result["model"]["results"]
    key, name = _ranking(result)
    if here[key] is not None:
        yield f"{name} on all your cases together is {with_bounds(here, key, '%')}."
        yield _comparison(result["comparison"])
        yield from _within_sites(result)
    if here["unfamiliar"] is None:
        yield "This model cannot tell whether your images are unfamiliar to it."
    else:
        share = there["unfamiliar"]
        own = "" if share is None else f", against {share:.1%} at its own sites"
        yours = with_bounds(here, "unfamiliar", "%")
        yield f"{yours} of your images look unfamiliar to the model{own}."
    yield from _unshared(result)
    for site, each in result["calibration"].items():
        weights = in_words(each["prevalence"], each["site"])
        yield f"At {site}, probabilities are weighted by {weights}. That changes no answer."
    if result["positive"] and not here.get("screening"):
        yield "The run chose no threshold for screening" + (
            "." if result["local_threshold"] else ", so no misses or false alarms are counted."
        )
    if local := result["local_threshold"]:
        yield _local(local)
    if other := result["against"]:
        yield from _paired(result, other)


def cautions(result: Scores) -> Iterator[str]:
    model, here = result["model"], result["pooled"]
    if result["unchecked"]:
        yield (
            f"This computer cannot recognise every image that the model learnt from at "
            f"{first_few(result['unchecked'])}. If any of them, or their patients, are among these "
            "cases, the scores are inflated."
        )
    if result["assumed"]:
        yield (
            "A private model cannot recognise the images that it learnt from. So the cases at "
            f"{first_few(result['assumed'])} are taken for those of its run, and only those that "
            "it would have tested are scored. If all are new, give --cache the cache of that run, "
            "or the site another name."
        )
    if other := result["against"]:
        if doubtful := [*other["unchecked"], *other["assumed"]]:
            yield (
                "This computer cannot recognise every image that the other model learnt from at "
                f"{first_few(dict.fromkeys(doubtful))}. If any of them, or their patients, are "
                "among these cases, the comparison favours that model."
            )
        if other["model"]["finished_at"]:
            yield f"The other model was finished at {other['model']['finished_at']}."
    for name, each in here["subgroups"].items():
        if each["withheld"]:
            yield (
                f"By {name}, {each['withheld']} of the {here['n']} cases are not shown: they have "
                "no value, or their group is too small or would give a small one away."
            )
    if site := model["finished_at"]:
        yield f"The model was finished at {site}, and the scores at its own sites are that one's."
    yield model["privacy"]
    if model["synthetic"]:
        yield "The model learnt from synthetic images."
    yield from TASKS[result["task"]].remarks(here)
    if model["results"]["split_by_image"]:
        yield (
            "The scores at the model's own sites are split by image: a patient may have been in "
            "both training and test, which inflates them."
        )
    yield from left_out_sentences(result["left_out"])
    if series := result["series"]:
        yield f"Series that were read: {first_few(f'{k} ({n})' for k, n in series.items())}."
    if loops := result["loops"]:
        yield f"Cine loops ({loops}) were judged by {_frames(result['frame'])}."
    if here["units"] < FEWEST_PATIENTS:
        yield f"There are no intervals: they need {FEWEST_PATIENTS} {here['unit']}."
    if unnamed := result["without_patient_id"]:
        yield (
            f"These scores are split by image: {unnamed} of the {here['n']} cases have no patient "
            "id. A patient with several counts several times, and may have taught the model."
        )


def left_out_sentences(reasons: Mapping[str, int]) -> Iterator[str]:
    left_out = dict(reasons)
    if seen := left_out.pop(SEEN, 0):
        yield f"Cases left out as the model was trained or tuned on them or their patient: {seen}."
    if left_out:
        yield f"Left out: {', '.join(f'{n} {why}' for why, n in left_out.items())}."


def size(result: Scores) -> str:
    here = result["pooled"]
    return f"{here['n']} cases" + (f" of {here['patients']} patients" if here["patients"] else "")


def has_intervals(result: Scores) -> bool:
    return bool(result["pooled"]["units"] >= FEWEST_PATIENTS)


def tables(result: Scores) -> Iterator[Table]:
    here, there = result["pooled"], result["model"]["results"]
    yield _rows(TASKS[result["task"]].rows, here, there)
    yield from (_further(rows, here) for rows in TASKS[result["task"]].further(here))
    if here.get("screening"):
        yield _screening(here["screening"], result["positive"])
    if (local := result["local_threshold"]) and local["threshold"] is not None:
        yield _screening(local, result["positive"], local=True)
    if result["against"]:
        yield _against(result, result["against"])
    for name, each in here["subgroups"].items():
        if each["groups"]:
            yield _subgroups(result, name, each["groups"])
    if "confusion" in here:
        yield _answers(here["confusion"], result["model"]["classes"])
    if result["calibration"]:
        yield _calibration(result["calibration"])
    if len(result["sites"]) > 1:
        key = TASKS[result["task"]].headline
        name = METRICS[key].title
        rows = [
            [site, str(each["n"]), with_bounds(each, key), with_bounds(each, "unfamiliar")]
            for site, each in result["sites"].items()
        ]
        yield Table("Each of your sites, in %", ["Site", "Cases", name, "Unfamiliar"], rows)


def legend(result: Scores) -> str:
    task = TASKS[result["task"]]
    return " ".join([task.words.legend, *(rows.note for rows in task.further(result["pooled"]))])


def _ranking(result: Scores) -> tuple[str, str]:
    key = TASKS[result["task"]].ranked_by
    return key, METRICS[key].title


def _within_sites(result: Scores) -> Iterator[str]:
    """The run's own headline, where it is not the figure for all cases together."""
    task, here = TASKS[result["task"]], result["pooled"]
    few = [
        f"{label} at {name} ({n})"
        for name, site in result["sites"].items()
        for label, n in site.get("too_few", {}).items()
    ]
    if few:
        yield f"Too few {here['unit']} to judge, under {FEWEST_OF_A_CLASS}: {first_few(few, 12)}."
    if task.site_means and here[task.headline] is not None and (few or len(result["sites"]) > 1):
        start = "Without those" if few else "Within a site"
        word = METRICS[task.headline].in_sentence
        mean = f" on average over {n} sites" if (n := here["sites_judged"]) > 1 else ""
        where = " at the one site that can be judged" * (n == 1 < len(result["sites"]))
        yield f"{start}, {word} is {with_bounds(here, task.headline, '%')}{mean}{where}."


def _comparison(change: Scores) -> str:
    if not change["classes"]:
        return "Nothing here was also tested at the model's own sites, so there is no comparison."
    sentence = (
        f"Over what both have ({first_few(change['classes'], 12)}) it is {change['after']:.1%} "
        f"here and {change['before']:.1%} at the model's own sites."
    )
    if not change["interval"]:
        return f"{sentence} There are too few patients to tell whether that is chance."
    return f"{sentence} The difference is {in_points(change)}, {_VERDICTS[change['verdict']]}."


def in_points(change: Scores, unit: str = " points") -> str:
    bounds = " to ".join(f"{100 * value:+z.1f}" for value in change["interval"] or ())
    return f"{100 * change['difference']:+z.1f}{unit}" + (bounds and f" ({bounds})")


def _local(local: Scores) -> str:
    if local["threshold"] is None:
        return str(local["undefined"]["threshold"])
    return (
        f"For a sensitivity of {100 * local['target_sensitivity']:g}%, your own threshold is "
        f"{local['threshold']}. It was chosen on {local['chosen_on']} positive {local['unit']}, "
        f"and flags {local['positive'] - local['missed']} of the other {local['positive']}. To use "
        f"it, give 'fedsim predict' --threshold {local['threshold']}."
    )


def _paired(result: Scores, other: Scores) -> Iterator[str]:
    key = TASKS[result["task"]].ranked_by
    if (change := other["changes"][key])["difference"] is None:
        yield "These cases give no score on which the two models can be compared."
        return
    yield (
        f"On the same cases, {METRICS[key].in_sentence} is {change['after']:.1%} with this model "
        f"and {change['before']:.1%} with the other, of run {other['model']['run']}. "
    ) + (
        f"The difference is {in_points(change)}, {_AGAINST[change['verdict']]}."
        if change["interval"]
        else "There are too few patients to tell whether that is chance."
    )


def _unshared(result: Scores) -> Iterator[str]:
    classes, task = result["model"]["classes"], TASKS[result["task"]]
    if new := result["new_classes"]:
        effect, fix = task.words.unlearnt, task.words.renaming
        yield (
            f"The model has not learnt {first_few((f'{k} ({n})' for k, n in new.items()), 12)}, so "
            f"it {effect}. If they are other names for {first_few(classes, 12)}, {fix} in a "
            "federation.toml beside the site's folder."
        )
    rest = [name for name in classes if name not in result["pooled"][task.rows.key]]
    if task.has_masks and rest:
        yield f"The model also outlines {first_few(rest, 12)}. No mask here has that to score."
    elif task.has_findings and rest:
        yield f"The model also looks for {first_few(rest, 12)}. No row here says who has that."


def _frames(frame: str) -> str:
    if frame == "all":
        return "all their frames, as in predict. The run's own scores rest on one frame each"
    what = "the mean of their frames" if frame == "mean" else f"their {frame} frame"
    return f"{what} alone, as at the model's own sites"


def _rows(rows: Rows, here: Scores, there: Scores) -> Table:
    cases, titles = rows.columns[0].key, (METRICS[key].title for key in rows.scores)
    cells = [
        [
            *(name, str(each[cases]), *(with_bounds(each, key) for key in rows.scores)),
            " / ".join(_percent(there[rows.key].get(name, {}).get(key)) for key in rows.scores),
        ]
        for name, each in here[rows.key].items()
    ]
    header = [rows.noun, "Cases", *titles, "At its own sites"]
    return Table(f"Each {rows.noun.lower()}, in %", header, cells)


def _further(rows: Rows, here: Scores) -> Table:
    def cell(row: Scores, key: str, form: str) -> str:
        if row[key] is None or form in ("score", "interval"):
            return "-" if row[key] is None else with_bounds(row, key, "%")
        return f"{row[key]:.3f}" if form == "amount" else str(row[key])

    cells = [[n, *(cell(row, *c[1:]) for c in rows.columns)] for n, row in here[rows.key].items()]
    return Table(rows.heading, [rows.noun, *(column.title for column in rows.columns)], cells)


def _screening(scores: Scores, positive: list[str], *, local: bool = False) -> Table:
    threshold = f"the model's own threshold of {threshold_text(scores['threshold'])}"
    if local:
        threshold = f"your threshold of {scores['threshold']}, without those that chose it"
    row = [
        f"{scores['missed']} of {scores['positive']}",
        f"{scores['false_alarms']} of {scores['negative']}",
        *(with_bounds(scores, key) for key in ("sensitivity", "specificity")),
    ]
    return Table(
        f"{scores['unit'].capitalize()} with {' or '.join(positive)}, flagged from {threshold}",
        ["Missed", "False alarms", "Sensitivity in %", "Specificity in %"],
        [row],
    )


def _against(result: Scores, other: Scores) -> Table:
    task = TASKS[result["task"]]
    of_a_class = METRICS[task.rows.scores[0]].title
    changes = {METRICS[key].title: other["changes"][key] for key in task.pooled}
    changes |= {f"{of_a_class}, {name}": each for name, each in other["class_changes"].items()}
    rows = [
        [name, _percent(each["after"]), _percent(each["before"]), in_points(each, "")]
        for name, each in changes.items()
        if each["difference"] is not None
    ]
    header = ["Score", "This model", "The other", "Difference"]
    return Table("Both models on the same cases, in %", header, rows)


def _subgroups(result: Scores, name: str, groups: Scores) -> Table:
    task, screens = TASKS[result["task"]], bool(result["pooled"].get("screening"))
    each_class = sorted(result["pooled"][task.rows.key].keys() & {*result["model"]["classes"]})
    key, sides = task.rows.scores[0], ("sensitivity", "specificity") if screens else ()
    rows = [
        [
            *(value, str(own["n"]), with_bounds(own, task.ranked_by)),
            *(_or_dash(own[task.rows.key].get(label), key) for label in each_class),
            *(with_bounds(own["screening"], side) for side in sides),
        ]
        for value, own in groups.items()
    ]
    titles = (f"{METRICS[key].title}, {label}" for label in each_class)
    header = ["Group", "Cases", METRICS[task.ranked_by].title, *titles]
    return Table(f"By {name}, in %", [*header, *(f"Screening {side}" for side in sides)], rows)


def _or_dash(scores: Scores | None, key: str) -> str:
    return with_bounds(scores, key) if scores and scores[key] is not None else "-"


def _calibration(sites: Scores) -> Table:
    rows = [
        [f"{name}, {way}", f"{site[way]['log_loss']:.3f}", _percent(site[way]["calibration_error"])]
        for name, site in sites.items()
        for way in ("unweighted", "weighted")
    ]
    header = ["Site", "Log loss", "Calibration error in %"]
    return Table("How far the probabilities are off; lower is better", header, rows)


def _answers(confusion: dict[str, dict[str, int]], classes: list[str]) -> Table:
    answers = [*filter(classes.__contains__, confusion), *sorted({*classes} - {*confusion})]
    rows = [[label, *(str(row.get(a, 0)) for a in answers)] for label, row in confusion.items()]
    return Table("What the model answered, in cases", ["Your label", *answers], rows)


def with_bounds(scores: Scores, key: str, unit: str = "") -> str:
    interval = scores["intervals"].get(key)
    bounds = f" ({100 * interval[0]:.0f}-{100 * interval[1]:.0f})" if interval else ""
    return _percent(scores[key]) + unit + bounds


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}"
