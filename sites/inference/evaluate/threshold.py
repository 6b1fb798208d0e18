"""A hospital's own screening threshold: half of its positive patients choose, the rest score it.

Of n positive patients, the one with the k-th lowest suspicion leaves a new one below it k times in
n + 1. The threshold is at the highest k for which that is within the target.
"""

import math
from collections.abc import Sequence
from decimal import ROUND_FLOOR, Context, Decimal

import numpy as np

from fedsim.errors import InputError
from fedsim.fingerprints import derive_seed
from fedsim.metrics.intervals import Scores, exact, reported
from fedsim.metrics.screening import FEWEST_POSITIVES
from fedsim.settings.sections import Settings
from fedsim.tasks.classification.counting import suspects
from sites.inference.evaluate.judging import Judged

_SLACK = 1e-9


def check_target(target: float, settings: Settings) -> None:
    if not settings.positive:
        raise InputError(
            "This model was trained without 'positive', so it screens for nothing. Leave out "
            "--sensitivity."
        )
    if not 0 < target < 1:
        raise InputError(
            f"--sensitivity is {target:g}. Give a share between 0 and 1, such as 0.95. No "
            "threshold promises to miss nobody."
        )


def local_threshold(
    sites: Sequence[Judged], classes: list[str], settings: Settings, target: float, unit: str
) -> Scores:
    """Negative patients choose nothing, so all of them are scored."""
    answered = [each for site in sites for each in site.answered]
    names = [f"{s.site.spec.name}/{each.case.patient}" for s in sites for each in s.answered]
    labels = np.array([each.case.label for each in answered], dtype=str)
    worst = np.array([each.probabilities[1] for each in answered])
    sides = settings.positive, settings.negative
    suspicion, truth, known = suspects(labels, worst, classes, np.array(names), *sides)
    lots = np.array([derive_seed("threshold", name) for name in np.unique(names).tolist()])
    positives = suspicion[truth][lots[truth].argsort()]
    choosing, scored, negatives = positives[::2], positives[1::2], suspicion[known & ~truth]
    fewest = max(FEWEST_POSITIVES, math.ceil(target / (1 - target) - _SLACK))
    about = {"target_sensitivity": target, "unit": unit, "threshold": None}
    if len(choosing) < fewest:
        reason = (
            f"No threshold was chosen: that for a sensitivity of {100 * target:g}% takes "
            f"{2 * fewest - 1} positive {unit}, half of them to choose it and half to score it, "
            f"and there are {len(positives)}."
        )
        return about | {"undefined": {"threshold": reason}}
    rank = math.floor((1 - target) * (len(choosing) + 1) + _SLACK)
    threshold = _rounded_down(float(np.sort(choosing)[min(rank, len(choosing)) - 1]))
    missed, alarms = int((scored < threshold).sum()), int((negatives >= threshold).sum())
    estimates = {
        "sensitivity": exact(len(scored) - missed, len(scored)),
        "specificity": exact(len(negatives) - alarms, len(negatives)),
    }
    reasons = {"specificity": f"None of the {unit} is negative."}
    return about | {
        "threshold": threshold,
        "chosen_on": len(choosing),
        "positive": len(scored),
        "negative": len(negatives),
        "missed": missed,
        "false_alarms": alarms,
        **reported(estimates, reasons, len(scored) + len(negatives), unit),
    }


def _rounded_down(probability: float) -> float:
    """Short enough to type, and nobody's own score. Near 1 it keeps two digits after the nines."""
    nines = math.floor(-math.log10(max(1 - probability, 1e-6)))
    return float(Context(2 + nines, ROUND_FLOOR).plus(Decimal(probability)))
