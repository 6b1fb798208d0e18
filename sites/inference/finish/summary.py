"""What finishing gave, in sentences and tables: for the terminal and the model's card alike."""

import re
from collections.abc import Iterator

from tabulate import tabulate

from fedsim.errors import first_few
from fedsim.hosting.console import new_table, plain_console, print_whole
from fedsim.io.export import ModelManifest
from fedsim.metrics.intervals import FEWEST_PATIENTS, Scores
from fedsim.metrics.screening import FEWEST_POSITIVES, threshold_text
from fedsim.tasks import METRICS, TASKS
from sites.inference.evaluate.verdict import Table, with_bounds

_VERDICTS = {"better": "better", "worse": "worse", "noise": "may be chance", None: "-"}


def print_finished(result: Scores) -> None:
    console = plain_console()
    for title, header, rows in _tables(result):
        console.print(title, style="bold")
        print_whole(console, new_table(header[:1], header[1:], rows))
        console.print()
    for sentence in _remarks(result):
        console.print(sentence)


def finished_card(manifest: ModelManifest, result: Scores) -> str:
    words, site = TASKS[result["task"]].words, result["site"]
    kind = "3D volumes" if manifest.is_volume else "2D images"
    does = words.does.format(names=", ".join(manifest.classes), input=kind)
    limits = [
        *["It learnt from synthetic images, so it says nothing about patients."]
        * manifest.synthetic,
        f"It is fitted to {site}, and its results hold only there.",
        "It flags an image as unfamiliar by this hospital's own images alone.",
        "The backbone's weights are not in this folder, and have a licence of their own.",
    ]
    blocks = [
        f"# Model finished at {_text(site)}",
        f"**{_text(str(manifest.warning))}**",
        f"{_text(does)}. **For research, not for diagnosis.**",
        _text(
            f"It joins the shared model of run {manifest.run}, which "
            f"{first_few(manifest.sites, 12)} taught with noise, to one that {site} trained "
            f"without noise on {result['training_cases']} of its own cases."
        ),
        "## Measured results",
    ]
    for title, header, rows in _tables(result):
        cells = [[*map(_text, row)] for row in rows]
        blocks += [f"{_text(title)}:", tabulate(cells, header, "github", disable_numparse=True)]
    blocks += [*map(_text, _remarks(result)), "## Limits"]
    return "\n\n".join([*blocks, "\n".join(f"- {_text(limit)}" for limit in limits)]) + "\n"


def _tables(result: Scores) -> Iterator[Table]:
    task, models = TASKS[result["task"]], result["models"]
    own = models["finished"]
    if not own["n"]:
        return
    keys = [key for key in task.shown if own[key] is not None]
    yield Table(
        f"Exact scores on the {own['units']} test {own['unit']} of {result['site']}, in %",
        ["Model", *(METRICS[key].title for key in keys)],
        [[name.capitalize(), *(with_bounds(s, key) for key in keys)] for name, s in models.items()],
    )
    if key := next((key for key in task.judged if own[key] is not None), None):
        yield Table(
            f"What the finished model gains in {METRICS[key].in_sentence}, in points",
            ["Over", "Gain", "Verdict"],
            [[name.capitalize(), *_gain(gains[key])] for name, gains in result["gains"].items()],
        )
    screened = {name: scores.get("screening") for name, scores in models.items()}
    if rows := [
        [
            name.capitalize(),
            threshold_text(each["threshold"]),
            f"{each['missed']} of {each['positive']}",
            f"{each['false_alarms']} of {each['negative']}",
        ]
        for name, each in screened.items()
        if each and each["threshold"] is not None
    ]:
        title = f"Screening for {' or '.join(result['positive'])}, by each model's own threshold"
        yield Table(title, ["Model", "Threshold", "Missed", "False alarms"], rows)


def _gain(change: Scores) -> list[str]:
    bounds = change["interval"] and " ({:+z.1f} to {:+z.1f})".format(
        *(100 * bound for bound in change["interval"])
    )
    return [f"{100 * change['difference']:+z.1f}{bounds or ''}", _VERDICTS[change["verdict"]]]


def _remarks(result: Scores) -> Iterator[str]:
    own, site = result["models"]["finished"], result["site"]
    if not own["n"]:
        yield f"{site} has no test case, so nothing was measured."
    elif own["units"] < FEWEST_PATIENTS:
        yield f"There are no intervals: they need {FEWEST_PATIENTS} {own['unit']}."
    else:
        yield "In brackets: 95% intervals. Those of the gains are paired, on the same cases."
    how = f"chosen on {result['validation']['n']} validation cases"
    if not result["validation"]["n"]:
        how = "the default, as there is no validation case"
    yield f"The other hospitals' part has the weight {result['weight']:g}, {how}."
    if result["positive"] and own["screening"]["threshold"] is None:
        yield (
            "The finished model flags nobody for screening: choosing its threshold needs "
            f"{FEWEST_POSITIVES} positive validation {own['unit']} at {site}."
        )
    if result["split_by_image"]:
        yield (
            "These scores are split by image: some cases have no patient id, so a test patient "
            "may have taught the models."
        )


def _text(text: str) -> str:
    """So that a name shows as it is, and makes no link, tag or column."""
    return re.sub(r"[\\`*\[\]<>|&~$#@]|:(?=\S)|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
