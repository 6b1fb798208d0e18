from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim.config import SplitSettings
from fedsim.errors import InputError
from sites.case import Case
from sites.splits import split_cases


def split(cases, seed=0, site="site", hospital=None, **shares):
    return split_cases(cases, SplitSettings(**shares), seed, site, hospital)


def singles(**counts):
    return [Case(f"{label}{i}.png", label) for label, n in counts.items() for i in range(n)]


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["", *"0123456789"])), max_size=80),
    st.integers(0, 99),
    st.sampled_from([None, "hospital"]),
    st.randoms(),
)
def test_no_patient_spans_two_splits_and_row_order_is_irrelevant(rows, seed, hospital, random):
    cases = [Case(f"{index}.png", *row) for index, row in enumerate(rows)]
    result = split(cases, seed, hospital=hospital)
    assert [case.file for case in result] == [case.file for case in cases]
    seen = defaultdict(set)
    for case in result:
        seen[case.patient_id or case.file].add(case.split)
    assert all(len(splits) == 1 and None not in splits for splits in seen.values())
    random.shuffle(cases)
    assert set(split(cases, seed, hospital=hospital)) == set(result)


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 200), st.integers(1, 30), st.integers(0, 99))
def test_each_class_is_split_70_10_20_to_within_one_case(a, b, seed):
    counts = Counter((case.label, case.split) for case in split(singles(a=a, b=b), seed))
    for label, n in (("a", a), ("b", b)):
        for name, share in (("train", 0.7), ("validation", 0.1), ("test", 0.2)):
            assert abs(counts[label, name] - share * n) < 1


def test_the_seed_changes_the_split():
    assert split(singles(a=30), seed=0) != split(singles(a=30), seed=1)


def test_a_returning_patient_falls_in_one_split_at_sites_of_one_hospital():
    def by_patient(site, patients, label):
        cases = [Case(f"{site}{p}.png", label, str(p)) for p in patients]
        return {case.patient_id: case.split for case in split(cases, site=site, hospital="h")}

    old, new = by_patient("old", range(600), "a"), by_patient("new", range(500, 700), "b")
    assert all(old[patient] == new[patient] for patient in old.keys() & new.keys())
    assert Counter(old.values())["test"] == pytest.approx(120, abs=30)


def test_given_splits_are_kept_and_validation_comes_out_of_training():
    cases = [Case(f"{i}.png", "a", split="train" if i < 16 else "test") for i in range(20)]
    result = split(cases)
    assert Counter(case.split for case in result[:16]) == {"train": 14, "validation": 2}
    assert {case.split for case in result[16:]} == {"test"}


def test_a_patient_given_two_splits_is_refused():
    with pytest.raises(InputError, match="'p' is in test and train"):
        split([Case("1.png", "a", "p", split="train"), Case("2.png", "a", "p", split="test")])


def test_a_share_of_zero_gets_no_case():
    assert {case.split for case in split(singles(a=50), validation=0.0)} == {"train", "test"}


def test_copies_of_one_file_share_a_split():
    cases = [Case(f"{index}.png", "ab"[index % 2]) for index in range(80)]
    digests = {case.file: str(index % 40) for index, case in enumerate(cases)}
    splits = [case.split for case in split_cases(cases, SplitSettings(), 0, "a", None, digests)]
    assert splits[:40] == splits[40:]
    assert splits.count("test") == 16


def visits(patients, each):
    return [
        Case(f"{p}-{i}.png", "ab"[p % 4 == 0], f"p{p}")
        for p in range(patients)
        for i in range(each)
    ]


@pytest.mark.parametrize("hospital", [None, "hospital"])
def test_each_patient_is_tested_in_exactly_one_fold(hospital):
    cases, tested = visits(200, 2), Counter()
    for fold in range(1, 5):
        result = split(cases, hospital=hospital, folds=4, fold=fold)
        assert len({(case.patient, case.split) for case in result}) == 200
        tested.update(case.file for case in result if case.split == "test")
        sizes = Counter(case.split for case in result)
        expected = {"train": 260, "validation": 40, "test": 100}
        assert sizes == pytest.approx(expected, abs=30 if hospital else 2)
    assert tested == Counter(case.file for case in cases)


def test_a_split_by_image_parts_patients_and_keeps_their_ids():
    result = split(visits(10, 10), by="image")
    assert len({case.patient for case in result}) == 10
    assert len({(case.patient, case.split) for case in result}) > 20
