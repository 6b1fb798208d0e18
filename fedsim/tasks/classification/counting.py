"""Turn a site's answers for single cases into the counts that may leave it.

`patients` [n] numbers each case's patient. `seed` decides the draws and must stay at the site.
In a histogram, bins with fewer than `floor` patients are merged.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim import protocol
from fedsim.metrics.ranking import EDGES, lowered_histogram, ranking
from fedsim.metrics.reliability import confidence_bins
from fedsim.metrics.shares import resample
from fedsim.tasks.scores import reaches


def class_counts(
    labels: NDArray[np.str_],
    probabilities: NDArray[np.float64],
    classes: Sequence[str],
    patients: NDArray[Any],
    seed: int,
    positive: Collection[str] = (),
    negative: Collection[str] = (),
    floor: int = 1,
) -> protocol.ClassCounts:
    """`probabilities` [n, classes] are the model's, and `labels` [n] may name other classes."""
    answers = np.array(classes)[probabilities.argmax(axis=1)]
    confusion: dict[str, dict[str, int]] = {}
    # Sorted, because the order of first appearance would tell of single cases.
    for (label, answer), n in sorted(Counter(zip(labels, answers, strict=True)).items()):
        confusion.setdefault(str(label), {})[str(answer)] = n
    names = np.union1d(labels, answers)
    true, answered = labels[:, None] == names, answers[:, None] == names
    draws = resample(np.hstack([true, true & answered, answered]), patients, seed)
    by_class = draws.astype(int).reshape(3, len(names), protocol.RESAMPLES).swapaxes(0, 1)
    return protocol.ClassCounts(
        cases=len(labels),
        patients=len(np.unique(patients)),
        confusion=confusion,
        class_patients={name: len(np.unique(patients[labels == name])) for name in confusion},
        draws={
            name: protocol.ClassDraws(cases=cases, correct=correct, answered=given)
            for name, (cases, correct, given) in zip(names.tolist(), by_class.tolist(), strict=True)
        },
        rankings={
            name: ranking(column, labels == name, patients, floor)
            for name, column in zip(classes, probabilities.T, strict=True)
        },
        confidence=confidence_bins(probabilities.max(axis=1), labels == answers, patients, floor),
        screening=(
            patient_ranking(labels, probabilities, classes, patients, positive, negative, floor)
            if positive
            else None
        ),
    )


def by_patient(
    labels: NDArray[np.str_],
    probabilities: NDArray[np.float64],
    classes: Sequence[str],
    patients: NDArray[Any],
    floor: int = 1,
) -> dict[str, protocol.Flagged]:
    """A patient has a class if any of their cases has it, and gets it if any is answered so."""
    answers, counts = np.array(classes)[probabilities.argmax(axis=1)], {}
    for name in sorted({*classes, *labels.tolist()}):
        truth, given = _worst(labels == name, patients), _worst(answers == name, patients)
        if reaches(floor, truth.sum(), (~truth).sum()):
            counts[name] = _sides(truth, ~truth, given)
    return counts


def patient_ranking(
    labels: NDArray[np.str_],
    probabilities: NDArray[np.float64],
    classes: Sequence[str],
    patients: NDArray[Any],
    positive: Collection[str],
    negative: Collection[str] = (),
    floor: int = 1,
) -> protocol.Ranking:
    """A patient is as positive, and looks as suspicious, as the worst of their cases.

    Only the model's other classes and `negative` are negative. A patient who is not positive but
    has a case of any further class may be either, and is left out.
    """
    suspicion, truth, known = suspects(labels, probabilities, classes, patients, positive, negative)
    return ranking(suspicion[known], truth[known], np.flatnonzero(known), floor)


def flagged(
    suspicion: NDArray[np.float64], truth: NDArray[np.bool_], known: NDArray[np.bool_], at: int
) -> protocol.Flagged:
    """Of the `suspects`, under the threshold of the bin `at`."""
    return _sides(truth, known & ~truth, suspicion >= EDGES[at])


def _sides(
    truth: NDArray[np.bool_], healthy: NDArray[np.bool_], over: NDArray[np.bool_]
) -> protocol.Flagged:
    return protocol.Flagged(
        found=int((truth & over).sum()),
        missed=int((truth & ~over).sum()),
        false_alarms=int((healthy & over).sum()),
        cleared=int((healthy & ~over).sum()),
    )


def positive_patients(
    labels: NDArray[np.str_],
    probabilities: NDArray[np.float64],
    classes: Sequence[str],
    patients: NDArray[Any],
    positive: Collection[str],
    floor: int = 1,
) -> protocol.Histogram:
    """To choose a threshold by."""
    suspicion, truth, _ = suspects(labels, probabilities, classes, patients, positive)
    return lowered_histogram(suspicion[truth], floor)


def suspects(
    labels: NDArray[np.str_],
    probabilities: NDArray[np.float64],
    classes: Sequence[str],
    patients: NDArray[Any],
    positive: Collection[str],
    negative: Collection[str] = (),
) -> tuple[NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_]]:
    """How suspicious each patient looks, whether they are positive, and whether that is known."""
    suspicion = probabilities[:, np.isin(classes, list(positive))].sum(axis=1)
    truth = _worst(np.isin(labels, list(positive)), patients)
    known = truth | ~_worst(~np.isin(labels, [*classes, *negative]), patients)
    return _worst(suspicion, patients), truth, known


def _worst(values: NDArray[Any], patients: NDArray[Any]) -> NDArray[Any]:
    """The highest of each patient's."""
    names, owners = np.unique(patients, return_inverse=True)
    worst = np.zeros(len(names), values.dtype)
    np.maximum.at(worst, owners, values)
    return worst
