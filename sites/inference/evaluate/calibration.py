"""Whether weighting by a prevalence makes the probabilities truer on a hospital's own cases."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedsim.metrics.intervals import Scores
from fedsim.metrics.reliability import (
    SMALLEST_PROBABILITY,
    calibration_error,
    confidence_bins,
    reliability,
)
from sites.inference.prevalence import Prevalence


def calibration(
    labels: Sequence[str], probabilities: NDArray[np.float64], prevalence: Prevalence
) -> Scores | None:
    """`probabilities` [2, n, classes] are without and with weighting.

    Cases of a class that the model lacks are left out.
    """
    truth = np.array(labels)[:, None] == np.array([*prevalence.shares])
    if not (known := truth.any(axis=1)).any():
        return None
    unweighted, weighted = (_scores(each[known], truth[known]) for each in probabilities)
    about = {"prevalence": prevalence.shares, "site": prevalence.site, "n": int(known.sum())}
    return about | {"unweighted": unweighted, "weighted": weighted}


def _scores(probabilities: NDArray[np.float64], truth: NDArray[np.bool_]) -> Scores:
    correct = probabilities.argmax(1) == truth.argmax(1)
    bins = confidence_bins(probabilities.max(1), correct, np.arange(len(correct)))
    return {
        "log_loss": float(-np.log(probabilities[truth].clip(SMALLEST_PROBABILITY, 1)).mean()),
        "calibration_error": calibration_error(reliability([bins])),
    }
