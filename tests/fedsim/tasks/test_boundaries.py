import math

import numpy as np
import pytest
import torch
from monai.metrics import compute_hausdorff_distance

from fedsim.protocol import Boundary, Healthy
from fedsim.tasks import TASKS
from fedsim.tasks.segmentation.boundaries import hd95
from fedsim.tasks.segmentation.overlaps import mask_counts
from fedsim.tasks.segmentation.scores import MaskScores

TASK = TASKS["segmentation"]
FOUND, MISSED, CLEAR, ALARM = [1, 0.5, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 1, 1]


def counts_of(cases, **fields):
    rows = np.array(cases, float)
    counts = mask_counts(rows, "ab"[: rows.shape[1]], np.arange(len(rows)), 0)
    return counts.model_copy(update=fields)


@pytest.mark.parametrize(("axis", "millimetres"), [(0, 1.5), (1, 6.0)])
def test_a_shift_is_measured_in_the_millimetres_of_its_axis(axis, millimetres):
    truth = np.pad(np.ones((20, 20), bool), 5)
    assert hd95(truth, np.roll(truth, 3, axis), (0.5, 2.0)) == millimetres
    assert hd95(truth, truth, (0.5, 2.0)) == 0
    assert math.isnan(hd95(truth, ~np.ones_like(truth), (0.5, 2.0)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("spacing", [(0.3, 0.7), (1.0, 0.5, 3.0)])
def test_the_distance_is_monais(spacing):
    rng, places = np.random.default_rng(0), np.indices([20] * len(spacing)).T
    truth, answer = (
        np.linalg.norm(places - rng.uniform(3, 16, len(spacing)), axis=-1) < r for r in (7, 4)
    )
    pair = (torch.from_numpy(mask)[None, None] for mask in (answer, truth))
    theirs = compute_hausdorff_distance(*pair, True, percentile=95, spacing=list(spacing))
    assert hd95(truth, answer, spacing) == pytest.approx(float(theirs), rel=1e-5)


def test_sites_without_a_spacing_add_nothing_to_the_distance():
    measured = counts_of(
        [[FOUND], [FOUND], [MISSED]], boundaries={"a": Boundary(cases=2, millimetres=5)}
    )
    unmeasured = counts_of([[FOUND]])
    assert MaskScores([unmeasured]).overall()["hd95_mm"] is None
    assert TASK.remarks(MaskScores([unmeasured]).overall()) == []
    scores = MaskScores([measured, unmeasured]).overall()
    assert scores["hd95_mm"] == 2.5
    assert TASK.remarks(scores)[0].endswith("2.5 mm for 'a' (2 of 4).")


def test_a_healthy_case_has_no_structure_at_all():
    counts = counts_of([[FOUND, ALARM], [ALARM, ALARM], [CLEAR, ALARM], [CLEAR, CLEAR]])
    scores = MaskScores([counts]).overall()
    assert scores["healthy_with_mask"] == pytest.approx(2 / 3)
    assert TASK.remarks(scores) == ["Healthy cases with an outline: 2 of 3."]


def test_stored_counts_tell_of_healthy_cases_only_with_one_structure():
    one, two = (counts_of([[ALARM] * n, [CLEAR] * n], healthy=None) for n in (1, 2))
    assert [MaskScores([c]).overall()["healthy_with_mask"] for c in (one, two)] == [0.5, None]


@pytest.mark.parametrize(
    "fields",
    [
        {"boundaries": {"a": Boundary(cases=2, millimetres=1)}},
        {"boundaries": {"b": Boundary(cases=0, millimetres=0)}},
        {"healthy": Healthy(cases=2, with_mask=0)},
        {"healthy": Healthy(cases=1, with_mask=2)},
    ],
)
def test_impossible_counts_are_refused(fields):
    TASK._check_counts(counts_of([[FOUND], [CLEAR]]), None)
    with pytest.raises(ValueError, match="more"):
        TASK._check_counts(counts_of([[FOUND], [CLEAR]], **fields), None)
