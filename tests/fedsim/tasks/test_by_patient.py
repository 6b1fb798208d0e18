"""Results by patient, against counts that are made by hand."""

import numpy as np
import pytest

from fedsim.protocol import Scope
from fedsim.tasks import TASKS
from fedsim.tasks.classification import counting
from fedsim.tasks.classification.scores import ClassScores
from fedsim.tasks.segmentation import overlaps
from fedsim.tasks.segmentation.scores import MaskScores

# Each patient's images, as the truth and then the answer.
PATIENTS = ["aa ab", "ab ab", "aa bb", "bb", "ba bb", "ba", "ca ca ca"]


def classified(floor):
    images = [(p, *image) for p, own in enumerate(PATIENTS) for image in own.split()]
    patients, labels, answers = map(np.array, zip(*images, strict=True))
    cases = labels, 1.0 * (answers[:, None] == np.array(["a", "b"])), ["a", "b"], patients
    counts = counting.class_counts(*cases, 0)
    return counts.model_copy(update={"by_patient": counting.by_patient(*cases, floor)})


def cells(row):
    kinds = ("true_positives", "false_negatives", "false_positives", "true_negatives")
    return [row[kind] for kind in kinds]


def test_a_patient_has_and_gets_what_any_of_their_images_does():
    rows = ClassScores([classified(1)]).by_patient()["rows"]
    assert {name: cells(row) for name, row in rows.items()} == {
        "a": [2, 1, 3, 1],
        "b": [3, 1, 2, 1],
        "c": [0, 1, 0, 6],
    }
    assert (rows["a"]["sensitivity"], rows["a"]["specificity"]) == (2 / 3, 1 / 4)


def test_a_class_of_too_few_patients_stays_at_the_site_however_many_images_they_have():
    assert [sorted(classified(floor).by_patient) for floor in (3, 4)] == [["a", "b"], []]
    rows = ClassScores([classified(1), classified(3)]).by_patient()["rows"]
    assert [(row["n"], row["withheld"]) for row in rows.values()] == [(6, 0), (8, 0), (1, 1)]


def test_counts_from_before_are_not_passed_off_as_part_of_the_whole():
    old = classified(1).model_copy(update={"by_patient": None})
    found = ClassScores([classified(1), old]).by_patient()
    assert (found["rows"], "from before" in found["undefined"]["rows"]) == (None, True)


def test_in_dice_by_patient_many_images_weigh_no_more_than_one():
    means = np.linspace(0.5, 0.9, 12)
    images = [(0, [1, 0.1, 0, 0])] * 30 + [(0, [0, 0, 1, 1])]
    images += [(1 + p, [1, mean + d, 0, 0]) for p, mean in enumerate(means) for d in (-0.1, 0.1)]
    images += [(20, [0, 0, 1, 1]), (20, [0, 0, 1, 1]), (21, [0, 0, 1, 0]), (22, [0, 0, 1, 0])]
    patients, found = (np.array(each) for each in zip(*images, strict=True))
    cases = found[:, None], ["lesion"], patients
    told = {"by_patient": overlaps.by_patient(*cases, 3)}
    counts = overlaps.mask_counts(*cases, 0).model_copy(update=told)
    row = MaskScores([counts]).by_patient()["rows"]["lesion"]
    each = np.append(means, 0.1)
    assert (row["present"], row["absent"], row["false_alarm_rate"]) == (13, 3, 1 / 3)
    assert row["dice"] == pytest.approx(each.mean())
    low, high = row["intervals"]["dice"]
    assert 1 < (high - low) / (2 * 1.96 * each.std() / 13**0.5) < 1.5
    assert overlaps.by_patient(*cases, 4) == {}


@pytest.mark.parametrize("change", [{"cleared": 2}, {"found": 3, "cleared": 0}])
def test_the_server_refuses_patients_that_the_other_counts_rule_out(change):
    counts, scope = classified(1), Scope(sites=[], groups=[], classes=["a", "b"])
    check = TASKS["classification"]._check_counts
    check(counts, scope)
    wrong = {"a": counts.by_patient["a"].model_copy(update=change)}
    with pytest.raises(ValueError, match="results by patient"):
        check(counts.model_copy(update={"by_patient": wrong}), scope)
