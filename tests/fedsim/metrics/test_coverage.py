"""How often a 95% interval holds the truth. The manual quotes what this finds."""

from collections import defaultdict

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from fedsim.metrics.changes import between, over_sites
from fedsim.metrics.intervals import mean_of
from fedsim.tasks.classification.counting import class_counts
from fedsim.tasks.classification.scores import ClassScores
from fedsim.tasks.segmentation.overlaps import mask_counts
from fedsim.tasks.segmentation.scores import MaskScores

CLASSES = np.array(["a", "b", "c"])
EVERYONE = 60_000


def owners_of(rng, patients, images):
    """With 0 `images`, a patient has three on average, and now and then a dozen."""
    return np.repeat(np.arange(patients), images or rng.geometric(1 / 3, patients))


def answers(rng, patients, images, skill):
    """Those of a model, and of a worse one. Most of the noise belongs to the patient."""
    truth, owners = rng.choice(3, patients, p=[0.55, 0.3, 0.15]), owners_of(rng, patients, images)
    own = 0.85 * rng.normal(size=(patients, 3)) + skill * np.eye(3)[truth]
    logits = own[owners] + 0.5 * rng.normal(size=(len(owners), 3))
    worse = logits + 0.7 * rng.normal(size=(patients, 3))[owners]
    return CLASSES[truth[owners]], softmax(logits, axis=1), softmax(worse, axis=1), owners


def class_truths(labels, probabilities):
    given = CLASSES[probabilities.argmax(1)]
    areas = [
        metrics.roc_auc_score(labels == c, p) for c, p in zip(CLASSES, probabilities.T, strict=True)
    ]
    true, said = labels == "b", given == "b"
    return {
        "accuracy": metrics.accuracy_score(labels, given),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, given),
        "macro_f1": metrics.f1_score(labels, given, average="macro"),
        "auroc": np.mean(areas),
        "b sensitivity": said[true].mean(),
        "b specificity": (~said)[~true].mean(),
        "b ppv": true[said].mean(),
        "b npv": (~true)[~said].mean(),
        "b f1": metrics.f1_score(true, said),
        "b auroc": areas[1],
    }


def outlines(rng, patients, images, failures):
    """Of two models. Most Dice scores are high, but some patients are missed altogether."""
    owners = owners_of(rng, patients, images)
    level = rng.beta(12, 3, patients) * (rng.random(patients) > failures)
    dice = level[owners] * rng.uniform(0.9, 1, len(owners))
    present, alarms = (rng.random((2, patients)) < [[0.8], [0.3]])[:, owners]
    return *(
        np.stack([present, present * each, ~present, ~present & alarms], axis=1)[:, None]
        for each in (dice, dice * rng.uniform(0.8, 1, patients)[owners])
    ), owners


def check_coverage(truths, simulated):
    held = defaultdict(list)
    for intervals in simulated:
        for name, truth in truths.items():
            if interval := intervals.get(name):
                held[name].append(interval[0] <= truth <= interval[1])
    coverage = {name: round(float(np.mean(held[name])), 3) for name in truths}
    print(coverage)
    assert min(coverage.values()) >= 0.93


def studies(*rows, repeats=500):
    return [pytest.param(*row, repeats, marks=pytest.mark.slow) for row in rows]


@pytest.mark.parametrize(
    ("patients", "images", "skill", "sites", "repeats"),
    [
        (10, 3, 1.5, 1, 100),
        *studies((10, 1, 1.5, 1), (10, 0, 3, 1), (12, 3, 1.5, 6), (30, 0, 1.5, 1)),
        *studies((30, 1, 3, 1), (100, 3, 1.5, 2)),
    ],
)
def test_intervals_of_classes_hold_the_truth(patients, images, skill, sites, repeats):
    rng = np.random.default_rng(0)
    labels, *models, _ = answers(rng, EVERYONE, 1, skill)
    truths, worse = (class_truths(labels, model) for model in models)
    changing = ("accuracy", "balanced_accuracy", "macro_f1")
    truths |= {f"change in {name}": worse[name] - truths[name] for name in changing}

    def simulated(seed):
        parts = [answers(rng, patients // sites, images, skill) for _ in range(sites)]
        first, second = (
            ClassScores(
                [
                    class_counts(part[0], part[model], CLASSES.tolist(), part[3], sites * seed + i)
                    for i, part in enumerate(parts)
                ]
            )
            for model in (1, 2)
        )
        of_b = first.details()["classes"]["b"]["intervals"]
        changes = {n: between(first.means()[n], second.means()[n], paired=True) for n in changing}
        return (
            first.overall()["intervals"]
            | {f"b {name}": interval for name, interval in of_b.items()}
            | {f"change in {name}": change[1]["interval"] for name, change in changes.items()}
        )

    check_coverage(truths, map(simulated, range(repeats)))


@pytest.mark.parametrize(
    ("patients", "images", "folds", "repeats"),
    [(40, 2, 2, 60), *studies((25, 0, 1), (150, 0, 5), repeats=200)],
)
def test_intervals_of_what_hospitals_get_and_gain_hold_the_truth(patients, images, folds, repeats):
    """At two hospitals. The truth is that over the classes which each had patients enough of."""
    rng, skills = np.random.default_rng(0), (1.0, 2.0)
    truths = []
    for skill in skills:
        labels, *models, _ = answers(rng, EVERYONE, 1, skill)
        right = [CLASSES[model.argmax(1)] == labels for model in models]
        truths.append({c: np.array([r[labels == c].mean() for r in right]) for c in CLASSES})

    def hospital(skill, seed):
        """Its counted classes, alone and joined."""
        parts = [answers(rng, patients // folds, images, skill) for _ in range(folds)]
        return tuple(
            ClassScores(
                [
                    class_counts(part[0], part[model], CLASSES.tolist(), part[3], folds * seed + i)
                    for i, part in enumerate(parts)
                ]
            ).counted()
            for model in (2, 1)
        )

    def errors(seed):
        sites = [hospital(skill, 2 * seed + i) for i, skill in enumerate(skills)]
        if not all(joined.names for _, joined in sites):
            return {}
        ends = [
            np.mean([truth[name] for name in joined.names], axis=0)
            for truth, (_, joined) in zip(truths, sites, strict=True)
        ]
        gains = [joined - alone for joined, alone in ends]
        found = {
            "score": (mean_of([s[1].mean() for s in sites]).interval, np.mean(ends, axis=0)[0]),
            "a gain": (over_sites(sites[:1], paired=True)["interval"], gains[0]),
            "mean gain": (over_sites(sites, paired=True)["interval"], np.mean(gains)),
        }
        return {name: [end - truth for end in ends] for name, (ends, truth) in found.items()}

    found = [each for each in map(errors, range(repeats)) if each]
    check_coverage(dict.fromkeys(found[0], 0), found)
    # An interval that held everything would pass the above.
    middles, halves = np.array([(sum(e := f["mean gain"]) / 2, np.ptp(e) / 2) for f in found]).T
    print("half the width, in standard errors:", halves.mean() / middles.std())
    assert halves.mean() < 3 * middles.std()


@pytest.mark.parametrize(
    ("patients", "images", "failures", "repeats"),
    [(10, 3, 0.1, 100), *studies((10, 1, 0), (10, 0, 0.1), (30, 0, 0.05), (100, 1, 0.1))],
)
def test_intervals_of_outlines_hold_the_truth(patients, images, failures, repeats):
    rng = np.random.default_rng(0)
    first, second = (each.sum(axis=0)[0] for each in outlines(rng, EVERYONE, 1, failures)[:2])
    truths = {
        "dice": first[1] / first[0],
        "false_alarm_rate": first[3] / first[2],
        "change": (second[1] - first[1]) / first[0],
    }

    def simulated(seed):
        *models, owners = outlines(rng, patients, images, failures)
        before, after = (MaskScores([mask_counts(m, ["lesion"], owners, seed)]) for m in models)
        change = between(before.by_class(), after.by_class(), paired=True)[1]
        return before.overall()["intervals"] | {"change": change["interval"]}

    check_coverage(truths, map(simulated, range(repeats)))
