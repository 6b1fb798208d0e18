"""How often a 95% interval holds the truth. docs/reports.md quotes what this prints."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import accuracy_score, balanced_accuracy_score

from fedsim.metrics.class_scores import ClassScores
from fedsim.metrics.counting import class_counts

CLASSES = np.array(["a", "b", "c"])


def site(rng, patients, images):
    """Half of the noise belongs to the patient, and half to the image."""
    truth = rng.choice(3, patients, p=[0.55, 0.3, 0.15])
    own = 0.7 * rng.normal(size=(patients, 3)) + 1.5 * np.eye(3)[truth]
    owners = np.repeat(np.arange(patients), images)
    logits = own[owners] + 0.7 * rng.normal(size=(len(owners), 3))
    return CLASSES[truth[owners]], softmax(logits, axis=1), owners


@pytest.mark.studies
def test_intervals_hold_the_truth_when_patients_have_three_images_each():
    rng = np.random.default_rng(0)
    labels, probabilities, _ = site(rng, 200_000, 1)
    answers = CLASSES[probabilities.argmax(1)]
    truth = [accuracy_score(labels, answers), balanced_accuracy_score(labels, answers)]
    for patients, least in ((10, 0.85), (30, 0.9), (100, 0.93)):
        held = []
        for seed in range(500):
            labels, probabilities, owners = site(rng, patients, 3)
            counts = class_counts(labels, probabilities, CLASSES.tolist(), owners, seed)
            intervals = ClassScores([counts]).overall()["intervals"]
            low, high = np.transpose([intervals["accuracy"], intervals["balanced_accuracy"]])
            held.append((low <= truth) & (truth <= high))
        print(patients, coverage := np.mean(held, axis=0))
        assert least <= coverage.min() <= coverage.max() <= 0.975
