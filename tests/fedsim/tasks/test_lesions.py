"""Lesions and volumes, against masks whose answers are counted by hand."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fedsim.methods.resolving import resolve_settings
from fedsim.metrics.intervals import NOT_SENT, exact_interval
from fedsim.privacy.curator import Curator
from fedsim.protocol import MaskEvaluation, Scope
from fedsim.tasks import TASKS, Outlined
from fedsim.tasks.segmentation.lesions.matching import matched
from fedsim.tasks.segmentation.scores import MaskScores
from sites.privacy.tallying import Tallier

TASK = TASKS["segmentation"]
SPACING = (2.0, 5.0, 10.0)  # A voxel is 0.1 ml.


def line(text):
    return np.array([[[mark == "#" for mark in text]]])


def answers(cases, patients=None, floor=1, spacing=SPACING):
    """Each case is a true and a drawn line of voxels."""

    def masks(_):
        for case in cases:
            truth, drawn = (torch.from_numpy(line(text)).byte() for text in case)
            yield Outlined(truth, drawn[None], lambda mask: mask, spacing)

    return SimpleNamespace(
        classes=["a"],
        patients=np.array(patients or range(len(cases))),
        floor=floor,
        held=lambda: ({"a"}, {"a"}),
        masks=masks,
    )


def counted(cases, *more, **named):
    return TASK.judge(answers(cases, *more, **named), None, 0).counts(np.ones(len(cases), bool))


def row(*parts):
    return MaskScores(parts).overall()["structures"]["a"]


CASES = [("##..##..", "###....#"), ("###.....", "........"), ("........", "#..#....")]


@pytest.mark.parametrize(
    ("truth", "drawn", "expected"),
    [
        ("....", "....", (0, 0, 0)),
        ("#..#", "....", (0, 2, 0)),
        ("....", "#.##", (0, 0, 2)),
        ("##.##.##", "########", (1, 2, 0)),
        ("#####", "##.##", (1, 0, 1)),
        ("#.........", "##########", (1, 0, 0)),
        ("#..........", "###########", (0, 1, 1)),
        # The second lesion overlaps the first piece most, but must leave it to the first.
        ("#.######", "######.#", (2, 0, 0)),
    ],
)
def test_lesions_are_paired_one_to_one(truth, drawn, expected):
    assert matched(line(truth), line(drawn)) == expected


def test_an_outline_of_everything_finds_nothing_and_corners_connect():
    truth = np.zeros((20, 20, 20), bool)
    truth[[1, 2, 9], [1, 2, 9], [1, 2, 9]] = True
    assert matched(truth, np.ones_like(truth)) == (0, 2, 1)
    assert matched(truth, truth) == (2, 0, 0)


def test_a_report_adds_up_lesions_and_gives_mean_volumes():
    found = row(counted(CASES), counted(CASES[:1]))
    keys = ("lesions_found", "lesions_missed", "false_lesions", "with_false_lesion")
    assert [found[key] for key in keys] == [2, 3, 4, 3]
    assert (found["lesion_sensitivity"], found["volume_cases"]) == (0.4, 3)
    sizes = [found[key] for key in ("true_ml", "drawn_ml", "volume_error_ml")]
    assert sizes == pytest.approx([1.1 / 3, 0.8 / 3, 0.3 / 3])


def test_each_case_has_its_own_row_at_the_site():
    _, header, rows = TASK.judge(answers(CASES), None, 0)
    assert header[4:] == ["lesions_found", "lesions_missed", "false_lesions", "true_ml", "drawn_ml"]
    expected = [[1, 1, 1, 0.4, 0.4], [0, 1, 0, 0.3, 0], [0, 0, 2, 0, 0.2]]
    assert np.array([own[4:] for (own,) in rows]) == pytest.approx(np.array(expected))


@pytest.mark.parametrize("spacing", [None, (1.0, 1.0)])
def test_no_volume_is_invented(spacing, monkeypatch):
    monkeypatch.setattr("fedsim.tasks.segmentation.boundaries.hd95", lambda *_: np.nan)
    counts = counted(CASES, spacing=spacing)
    assert (row(counts)["true_ml"], row(counts)["volume_cases"]) == (None, 0)
    assert "known spacing" in row(counts)["undefined"]["true_ml"]
    assert [rows.heading for rows in TASK.further(MaskScores([counts]).overall())] == ["Lesions"]
    assert TASK.judge(answers(CASES, spacing=spacing), None, 0).rows[0][0][-2:] == [None, None]
    assert row(counts, counted(CASES))["true_ml"] == pytest.approx(0.35)


def test_the_volumes_of_few_patients_or_of_a_subgroup_stay_at_the_site():
    cases, patients = [CASES[0]] * 6 + [CASES[2]] * 3, [0, 0, 0, 1, 1, 1, 2, 3, 4]
    assert [list(counted(cases, patients, floor).volumes) for floor in (2, 3)] == [["a"], []]
    group = TASK.judge(answers(cases, patients), None, 0).counts(np.arange(9) > 0)
    assert (group.volumes, group.lesions["a"].found) == (None, 5)
    assert row(group, counted(cases))["true_ml"] is None


def test_many_lesions_of_one_patient_do_not_narrow_the_interval():
    one, many = (counted([("#." * n, "#." * n), ("#." * n, ".." * n)] * 6) for n in (1, 9))
    intervals = [row(counts)["intervals"]["lesion_sensitivity"] for counts in (one, many)]
    assert intervals == [pytest.approx(exact_interval(0.5, 12))] * 2


def test_stored_counts_give_no_lesions_and_no_total_that_lacks_them():
    new = counted(CASES)
    old = MaskEvaluation.model_validate(new.model_dump(exclude={"lesions", "volumes"}))
    for parts in ([old], [old, new]):
        assert (row(*parts)["lesions_found"], row(*parts)["true_ml"]) == (None, None)
        assert "before" in row(*parts)["undefined"]["lesions_found"]
        assert TASK.further(MaskScores(parts).overall()) == []


@pytest.mark.parametrize(
    ("field", "wrong"),
    [
        ("lesions", {"found": 0, "missed": 1, "squares": 1}),
        ("lesions", {"squares": 10}),
        ("lesions", {"squares": None}),
        ("lesions", {"with_false": 0, "false": 0}),
        ("lesions", {"with_false": 4, "false": 9}),
        ("volumes", {"cases": 3}),
        ("volumes", {"error": 0.1}),
        ("volumes", {"error": 9.0}),
    ],
)
def test_the_server_refuses_what_cannot_be(field, wrong):
    counts = counted(CASES)
    TASK._check_counts(counts, None)
    own = getattr(counts, field)["a"]
    for changed in ({"a": own.model_copy(update=wrong)}, {"b": own}):
        with pytest.raises(ValueError, match=f"its {field} cannot"):
            TASK._check_counts(counts.model_copy(update={field: changed}), None)


def test_the_server_refuses_volumes_below_a_sites_floor():
    reply, scope = MaskEvaluation(**dict(counted(CASES))), SimpleNamespace(classes=["a"])
    site = SimpleNamespace(classes={"a": 9}, test={"a": 2}, splits={"test": 3}, min_class_size=2)
    TASK._check_totals(reply, site, scope)
    site.min_class_size = 3
    with pytest.raises(ValueError, match="too few patients"):
        TASK._check_totals(reply, site, scope)


@pytest.fixture
def tallies():
    settings = {"task": "segmentation", "privacy.epsilon": 8, "privacy.classes": ["a"]}
    return TASK.tallies(resolve_settings(settings), Scope(sites=["s"], groups=["s"], classes=["a"]))


def test_a_patient_with_any_number_of_lesions_stays_within_the_bound_and_the_budget(tallies):
    own = answers([("#..." * 50, "#.#." * 50)] * 4, [0] * 4)
    tables, forms, curator = tallies.test_tables(own), tallies.for_sites(), Curator(2.0)
    assert tables["lesions"].tolist() == [[[1, 0, 1]]] * 4
    assert np.linalg.norm(tables["lesions"][0]) == pytest.approx(forms["lesions"].bound)
    sums = Tallier(curator, 1, None).sums(forms, tables, own.patients)
    costs = [forms[name].bound ** 2 / (sums[name].variance - 1 / 6) for name in forms]
    assert sum(costs) == pytest.approx(2.0)


def test_tallies_count_patients_and_tell_no_volume(tallies):
    own = answers(CASES * 6)
    tallier = Tallier(Curator(None), 3, 0)
    sums = tallier.sums(tallies.for_sites(), tallies.test_tables(own), own.patients)
    site = SimpleNamespace(taught=["a"], train={"a": 5}, splits={"train": 9})
    found = row(tallies.counts(sums, site))
    assert [found[k] for k in ("lesions_found", "lesions_missed", "with_false_lesion")] == [
        3,
        9,
        12,
    ]
    assert [found["undefined"][key] for key in ("false_lesions", "true_ml")] == [NOT_SENT] * 2
    low, high = found["intervals"]["lesion_sensitivity"]
    assert low < exact_interval(0.25, 12)[0] < exact_interval(0.25, 12)[1] < high
