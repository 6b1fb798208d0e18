from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim.settings.sections import SplitSettings
from sites.cases.splits.memory import patient_key
from sites.cases.splits.sides import Cohort, choose_sides, find_copies
from sites.catalogue.case import Case


def cohort(cases, site="site", hospital=None, digests=None, **more):
    own = {case.file: f"bytes of {case.file}" for case in cases} | (digests or {})
    return Cohort(site, hospital, cases, own, {}, **more)


def sides(cohorts, seed=0, **rule):
    return choose_sides(cohorts, find_copies(cohorts), SplitSettings(**rule), seed)


def split(cases, seed=0, site="site", hospital=None, digests=None, remembered=None, **rule):
    own = cohort(cases, site, hospital, digests, remembered=remembered or {})
    return {place.file: side for place, side in sides([own], seed, **rule).items()}


def patients(first=0, **counts):
    return [
        Case(f"{label}{i}.png", label, f"{label}{i}")
        for label, n in counts.items()
        for i in range(first, first + n)
    ]


def visits(count, each):
    return [
        Case(f"{p}-{i}.png", "ab"[p % 4 == 0], f"p{p}") for p in range(count) for i in range(each)
    ]


def changes(cases, rng):
    """What happens to a hospital's data: one erased, one relabelled, a third gone, many new."""
    one, classes = rng.integers(len(cases)), sorted({case.label for case in cases})
    other = classes[classes.index(cases[one].label) - 1]
    return [
        cases[:one] + cases[one + 1 :],
        [*cases[:one], replace(cases[one], label=other), *cases[one + 1 :]],
        [case for case in cases if rng.random() > 1 / 3],
        cases + patients(1000, **dict.fromkeys(classes, len(cases) // 4)),
    ]


def kept(before, after):
    return np.mean([before[file] == after[file] for file in before.keys() & after.keys()])


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["", *"123456789"])), max_size=80),
    st.integers(0, 99),
    st.sampled_from([None, "hospital"]),
    st.randoms(),
)
def test_no_patient_spans_two_splits_and_row_order_is_irrelevant(rows, seed, hospital, random):
    cases = [Case(f"{index}.png", *row) for index, row in enumerate(rows)]
    result, seen = split(cases, seed, hospital=hospital), defaultdict(set)
    for case in cases:
        seen[case.patient].add(result[case.file])
    assert all(len(splits) == 1 for splits in seen.values())
    random.shuffle(cases)
    assert split(cases, seed, hospital=hospital) == result


@pytest.mark.parametrize("seed", range(10))
def test_with_no_stored_state_nearly_all_keep_their_split_whatever_happens(seed):
    cases = patients(a=150, b=100, c=6)
    before = split(cases, seed)
    for changed in changes(cases, np.random.default_rng(seed)):
        assert kept(before, split(changed, seed)) >= 0.98


@pytest.mark.parametrize("seed", range(10))
def test_with_a_memory_everyone_keeps_their_split_at_the_smallest_site(seed):
    cases = patients(a=7, b=5)
    before = split(cases, seed)
    memory = {patient_key(case, "", SplitSettings()): before[case.file] for case in cases}
    for changed in changes(cases, np.random.default_rng(seed)):
        assert kept(before, split(changed, seed, remembered=memory)) == 1


def test_a_case_without_an_id_keeps_its_split_when_it_moves_to_another_folder_or_site():
    def run(site, folder):
        cases = [Case(f"{folder}/{i}.png", folder) for i in range(200)]
        digests = {case.file: str(index) for index, case in enumerate(cases)}
        return list(split(cases, site=site, digests=digests).values())

    assert run("north", "benign") == run("renamed", "malignant")


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 60), st.integers(4, 12), st.integers(0, 99))
def test_a_small_class_is_both_taught_and_tested(a, b, seed):
    cases = patients(a=a, b=b)
    result = split(cases, seed)
    counts = Counter(result[case.file] for case in cases if case.label == "b")
    assert counts["train"] >= 3
    assert counts["test"] >= round(b / 5)
    assert counts["validation"] >= (b >= 10 and counts["train"] > 4)


@pytest.mark.parametrize("folds", [2, 3, 5])
def test_a_small_class_is_taught_in_every_fold(folds):
    for seed in range(20):
        result = split(patients(a=7), seed, folds=folds)
        assert Counter(result.values())["train"] >= 3


def test_the_shares_are_kept_on_average_and_the_seed_changes_the_split():
    cases = patients(a=3000)
    expected = {"train": 2100, "validation": 300, "test": 600}
    assert Counter(split(cases).values()) == pytest.approx(expected, abs=70)
    assert kept(split(cases, 0), split(cases, 1)) < 0.6
    assert set(split(cases, validation=0.0).values()) == {"train", "test"}


def test_a_returning_patient_falls_in_one_split_at_sites_of_one_hospital():
    for seed in range(20):
        old, new = patients(a=40), [replace(case, label="b") for case in patients(30, a=8)]
        ours, theirs = (split(c, seed, site, "h") for site, c in (("old", old), ("new", new)))
        assert kept(ours, theirs) == 1


def test_given_splits_are_kept_and_validation_comes_out_of_training():
    cases = [replace(c, split="train" if i < 16 else "test") for i, c in enumerate(patients(a=20))]
    result = list(split(cases).values())
    assert set(result[:16]) == {"train", "validation"}
    assert set(result[16:]) == {"test"}
    memory = {patient_key(case, "", SplitSettings()): "test" for case in cases}
    assert list(split(cases, remembered=memory).values()) == result


@pytest.mark.parametrize("by", ["patient", "image"])
def test_copies_share_a_side_within_and_across_sites(by):
    north, south = patients(a=80), patients(b=40)
    same = {case.file: str(index % 40) for index, case in enumerate(north + south)}
    result = sides(
        [cohort(north, "north", digests=same), cohort(south, "south", digests=same)], by=by
    )
    splits = list(result.values())
    assert splits[:40] == splits[40:80] == splits[80:]
    assert "test" in splits


def test_of_copies_on_given_sides_only_the_test_case_stays():
    cases = [Case("1.png", "a", "p", split="train"), Case("2.png", "a", "q", split="test")]
    cases.append(Case("3.png", "a", "p", split="train"))
    assert split(cases, digests={"1.png": "same", "2.png": "same"}) == {"2.png": "test"}


@pytest.mark.parametrize("version", [1, 2])
def test_a_newcomer_never_tests_on_what_a_member_trained_on(version):
    member = [replace(case, split="train") for case in patients(a=30)]
    new = patients(b=60)
    new[0] = replace(new[0], split="test")
    same = {case.file: str(index) for cases in (member, new) for index, case in enumerate(cases)}
    cohorts = [cohort(member, "old", digests=same, settled=True), cohort(new, "new", digests=same)]
    result = sides(cohorts, version=version)
    assert {result.get(("new", case.file)) for case in new[:30]} == {"train", None}
    assert {result["old", case.file] for case in member} == {"train"}
    assert "test" in {result["new", case.file] for case in new[30:]}


def test_a_logo_in_every_patients_folder_does_not_make_them_one():
    cases = visits(50, 2)
    result = split(cases, digests={case.file: "logo" for case in cases[::2]})
    assert {result[case.file] for case in cases[1::2]} == {"train", "validation", "test"}
    assert {result.get(case.file) for case in cases[::2]} == {"test", None}


@pytest.mark.parametrize("hospital", [None, "hospital"])
def test_each_patient_is_tested_in_exactly_one_fold(hospital):
    cases, tested = [*visits(200, 2), *patients(rare=4)], Counter()
    for fold in range(1, 5):
        result = split(cases, hospital=hospital, folds=4, fold=fold)
        assert len({(case.patient, result[case.file]) for case in cases}) == 204
        tested.update(file for file, side in result.items() if side == "test")
        expected = {"train": 263, "validation": 40, "test": 101}
        assert Counter(result.values()) == pytest.approx(expected, abs=36)
    assert tested == Counter(case.file for case in cases)


def test_a_split_by_image_parts_patients():
    cases = visits(10, 10)
    result = split(cases, by="image")
    assert len({(case.patient, result[case.file]) for case in cases}) > 15


def test_version_1_gives_the_split_that_older_runs_had():
    result = split(visits(20, 1), site="north", version=1)
    assert "".join(side[1] for side in result.values()) == "rrrrrrrrrrarrrreeree"
