import numpy as np
import pytest
from scipy.stats import mannwhitneyu

from sites.cases.manifest import Manifest
from sites.catalogue.case import Case
from sites.check.federation import check_federation
from sites.check.shortcut import shortcuts, warning
from tests.sites.check.test_check import write


def site(split="train", images=1, **patients):
    cases = [
        Case(f"{label}{n}-{image}", label, f"{label}{n}", split=split)
        for label, count in patients.items()
        for n in range(count)
        for image in range(images)
    ]
    return Manifest(cases=cases, digests={})


def test_the_auroc_is_that_of_scoring_each_patient_by_their_sites_share():
    counts = [(30, 10), (5, 45), (6, 2), (0, 7), (20, 20)]
    found = shortcuts({str(n): site(a=a, b=b) for n, (a, b) in enumerate(counts)})
    scores = [np.repeat([a / (a + b) for a, b in counts], side) for side in np.transpose(counts)]
    expected = mannwhitneyu(*scores).statistic / (len(scores[0]) * len(scores[1]))
    assert [each.auroc for each in found] == pytest.approx([expected] * 2)


@pytest.mark.parametrize(
    ("one", "other", "warns"),
    [
        (site(a=75, b=25), site(a=25, b=75), True),
        (site(a=740, b=260), site(a=260, b=740), False),
        (site(a=3, b=0), site(a=1, b=3), False),
        (site(a=3, b=0, images=50), site(a=1, b=3, images=50), False),
        (site(a=50), site(b=50, split="test"), False),
        (site(a=50), site(a=50), False),
    ],
)
def test_it_takes_a_strong_link_among_enough_training_patients(one, other, warns):
    assert bool(warning(shortcuts({"one": one, "other": other}))) == warns


def test_many_small_sites_that_are_alike_seldom_raise_it():
    draws = np.random.default_rng(0).binomial(6, 0.15, (40, 20))
    found = [shortcuts({str(n): site(a=a, b=6 - a) for n, a in enumerate(d)})[0] for d in draws]
    assert sum(each.auroc >= 0.75 for each in found) > 20
    assert sum(each.is_strong for each in found) <= 2


def test_check_warns_and_a_run_can_still_start(tmp_path):
    write(tmp_path / "data" / "north", {"red": 20})
    write(tmp_path / "data" / "south", {"green": 20})
    report = check_federation(tmp_path / "data").as_json()
    assert report["can_run"]
    assert report["site_auroc"] == {"green": 1, "red": 1}
    assert "100% have 'green' at south, and 0% at north" in report["problems"][0]


def test_a_finding_that_a_site_does_not_record_is_not_absent_there():
    def findings(*labels):
        cases = [Case(str(n), label, split="train") for n, label in enumerate(labels * 20)]
        return Manifest(cases=cases, digests={}, has_findings=True)

    both = findings("mass=1|oedema=1", "mass=0|oedema=1", "mass=1|oedema=1", "mass=0|oedema=0")
    found = shortcuts({"a": both, "b": findings("mass=1", "mass=0"), "c": both})
    assert [(each.label, each.auroc, [*each.shares]) for each in found] == [
        ("mass", 0.5, ["a", "b", "c"]),
        ("oedema", 0.5, ["a", "c"]),
    ]
