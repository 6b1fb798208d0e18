"""Numbers, dates and scores in a clinician's words."""

from collections.abc import Iterable
from datetime import date

from dashboard.blocks import Byline, Score
from fedsim.methods.registry import method_name
from fedsim.metrics.intervals import FEWEST_OF_A_CLASS
from fedsim.protocol import UNLISTED
from fedsim.tasks import METRICS
from server.reporting.reports import Report
from server.reporting.wording import about, has_noise

DISCLAIMER = "For research. Not for diagnosis."
SYNTHETIC = "Synthetic data: invented hospitals and images."
BY_IMAGE = "split by image"
EVERYONE = "All hospitals so far"
BASELINE = "Always one answer"
TOO_SMALL = "too small to judge"
WORSE = "Made worse by an update"

RARE = (
    "A diagnosis with few cases weighs as much as any other in balanced accuracy and AUROC, so one "
    "case can swing them."
)
MIDDLE_YEAR = (
    "Unless a hospital gave a date, its year is roughly that by which half of its patients had "
    "their first image."
)
NOT_TALLIED = "Estimated counts give no AUROC and no ROC curve."
VERDICTS = (
    "A change counts as better or worse only if its 95% confidence interval leaves out zero. One "
    "that could be chance may still be real."
)
CHANCE = f"Both were tested on the same cases. {VERDICTS}"

TITLES = {key: metric.title for key, metric in METRICS.items()}
MEANINGS = {key: metric.meaning for key, metric in METRICS.items()}
SCREENING = {
    "patient_sensitivity": "Sensitivity in screening",
    "patient_specificity": "Specificity in screening",
}

_LEFT_OUT = {
    "unlabelled": "without a label",
    "unmatched": "that matched no image",
    "unreadable": "that could not be read",
    "copies": "whose patient has a picture on another side of the split",
    "removed": "that the hospital has since taken out of its data",
}
_METHODS = {
    "local": "each hospital alone",
    "pooled": "all images in one place",
    "pooled-full": "all images in one place, with the whole network retrained",
    "finetune": "one model, retrained at each hospital",
    "fedavg": "federated averaging",
    "fedprox": "federated averaging, restrained",
}


def stamps(byline: Byline) -> list[str]:
    by_image = [f"{BY_IMAGE.capitalize()}."] * byline.split_by_image
    return [DISCLAIMER, *[SYNTHETIC] * byline.synthetic, *by_image, *[f"{WORSE}."] * byline.worse]


def left_out(estimated: bool) -> str:
    return (
        f"A diagnosis needs {FEWEST_OF_A_CLASS} test patients at a hospital to count in its "
        f"balanced accuracy{' and AUROC' * (not estimated)}, and a hospital needs two such "
        "diagnoses."
    )


def amount(score: Score) -> str:
    if score.value is None:
        return "\N{EN DASH}"
    if score.unit == "percent" and 1e-9 < min(score.value, 1 - score.value) <= 0.0005:
        return "over 99.9%" if score.value > 0.5 else "under 0.1%"  # Neither all nor none.
    return _number(score.value, score) + {"percent": "%", "points": " points"}.get(score.unit, "")


def bounds(score: Score) -> str:
    if not score.interval:
        return ""
    low, high = (_number(bound, score) for bound in score.interval)
    return f"{low} to {high}{'%' if score.unit == 'percent' else ''}"


def remark(score: Score) -> str:
    return "; ".join(filter(None, [score.note, "too few to judge" if score.unsure else ""]))


def spoken(score: Score) -> str:
    """A score for the middle of a sentence."""
    if score.interval:
        return f"{amount(score)} (95% CI {bounds(score)})"
    return f"{amount(score)} (too few to judge)" if score.unsure else amount(score)


def in_sentence(metric: str) -> str:
    return METRICS[metric].in_sentence


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_units(count: int, scores: Report) -> str:
    """So many patients; or, where these scores' cases lack patient ids, what stands for them."""
    unit: str = scores["unit"]
    singular = " or ".join(w.replace("ies", "y").removesuffix("s") for w in unit.split(" or "))
    rough = "about " if scores.get("estimated") else ""
    return f"{rough}{count:,} {singular if count == 1 else unit}"


def in_cases(count: int, scores: Report, noun: str = "case") -> str:
    """So many of the cases behind these scores. An estimate counts patients instead."""
    if not scores.get("estimated"):
        return counted(count, noun)
    return f"{about(count) if count else 'few'} {noun.replace('case', scores['unit'])}"


def errors_among(errors: int, among: int, scores: Report) -> str:
    """In the units of `scores`. A rounded 0 is never told as none."""
    if scores.get("estimated"):
        return f"{about(errors)} of {in_units(among, scores)}"
    return f"{errors:,} of {in_units(among, scores)}"


def diseases(report: Report) -> str:
    return listed(report["settings"]["positive"], "or")


def target(screening: Report) -> str:
    return f"{100 * screening['target_sensitivity']:g}%"


def labelled(title: str, scores: Report) -> str:
    """A score's title, which says so if a patient may be in both training and test."""
    return f"{title}, {BY_IMAGE}" if scores["split_by_image"] else title


def listed(names: Iterable[str], last_word: str = "and", most: int = 6) -> str:
    words = list(names)
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1} others"]
    return f" {last_word} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def unused(report: Report, reason: str, count: int) -> str:
    if reason == UNLISTED:
        whom = counted(count, "patient" if has_noise(report) else "case")
        return f"about {whom} with a diagnosis that is not on the run's list"
    return f"{counted(count, 'record')} {_LEFT_OUT.get(reason, f'({reason})')}"


def not_plotted(names: Iterable[str]) -> str:
    return f"The test set is too small to plot at {listed(names, most=30)}."


def when(iso_date: str | None) -> str:
    """A year or a month is stored as its first day, so such a day is not spelt out."""
    if iso_date is None:
        return ""
    day = date.fromisoformat(iso_date)
    if day.day > 1:
        return f"{day.day} {day:%b %Y}"
    return f"{day:%b %Y}" if day.month > 1 else str(day.year)


def method_title(method: str) -> str:
    return f"{method} ({_METHODS[method]})" if method in _METHODS else method_name(method)


def _number(value: float, score: Score) -> str:
    if score.unit == "plain":
        return f"{value:z.3f}".replace("-", "\N{MINUS SIGN}")
    signed = score.unit == "points" and round(100 * value, 1) != 0
    return f"{100 * value:{'+' if signed else ''}z.1f}".replace("-", "\N{MINUS SIGN}")
