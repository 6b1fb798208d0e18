"""Results by patient, beside those by image."""

from dashboard.blocks import Blocks, Cell, Heading, Note, Notice, Score, Table
from dashboard.reading import share, task_of
from dashboard.wording import TITLES, counted
from server.reporting.reports import Report
from server.reporting.wording import answered

_OF_DIAGNOSES = (
    "A patient has a diagnosis if any of their images has it, and gets that answer if it is the "
    "likeliest for any of them. So more images give more chances both to be found and to be "
    "wrongly flagged."
)
_OF_STRUCTURES = (
    "A patient's Dice is the mean over their images with the structure, and all patients weigh the "
    "same. A patient without it in any image has a false outline if any of them has one."
)
_OF_FINDINGS = (
    "A patient has a finding if any of their images has it, and is flagged if the model reports it "
    "in any in which it is known."
)
_MEANINGS = {"classes": _OF_DIAGNOSES, "structures": _OF_STRUCTURES, "findings": _OF_FINDINGS}
_RATES = {
    "sensitivity": ("true_positives", "false_negatives"),
    "specificity": ("true_negatives", "false_positives"),
}


def beside_images(report: Report, scores: Report, details: Report) -> Blocks:
    one = answered(report)
    yield Heading(f"By patient and by {one}")
    if scores["unit"] == f"{one}s":
        yield Notice("info", f"No {one} here has a patient id, so results are only by {one}.")
        return
    if scores["n"] == scores["patients"] and not scores["estimated"]:
        yield Notice("info", f"Each test patient has one {one}, so the results are the same.")
        return
    if (found := details["by_patient"]["rows"]) is None:
        yield Notice("info", details["by_patient"]["undefined"]["rows"])
        return
    task, outlines = task_of(report), "structures" in scores
    images = (scores | details)[task.rows.key]
    keys = ("dice", "false_alarm_rate") if outlines else tuple(_RATES)
    cell = _of_structure if outlines else _of_diagnosis
    rows: list[list[Cell]] = [
        [name, *(each for key in keys for each in (cell(images[name], key), cell(own, key)))]
        for name, own in found.items()
        if name in images
    ]
    titles = [f"{TITLES[key]} by {unit}" for key in keys for unit in (one, "patient")]
    yield Table("patients", [task.words.thing.capitalize(), *titles], rows)
    notes = [_MEANINGS[task.rows.key].replace("image", one)]
    if scores["unit"] != "patients":
        notes.append(f"Where there is no patient id, each study or {one} counts as a patient.")
    if any(own["withheld"] for own in found.values()):
        notes.append(
            f"A hospital withholds its counts by patient if very few have the {task.words.thing}, "
            f"or very few lack it. Its {one}s still count."
        )
    yield Note(" ".join(notes))


def _of_diagnosis(found: Report, key: str) -> Score:
    right, wrong = (found[each] for each in _RATES[key])
    return _cell(found, key, right + wrong, f"{right:,} of {right + wrong:,}")


def _of_structure(found: Report, key: str) -> Score:
    among = found["present" if key == "dice" else "absent"]
    return _cell(found, key, among, f"among {among:,}")


def _cell(found: Report, key: str, among: int, counts: str) -> Score:
    withheld = found.get("withheld", 0)
    if not among:
        return Score(None, note="withheld" if withheld else "nobody")
    without = f", without {counted(withheld, 'hospital')}" * bool(withheld)
    return share(found, key, among, counts + without)
