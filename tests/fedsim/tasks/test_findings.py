from itertools import combinations

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score

from fedsim.protocol import FindingCounts
from fedsim.statistics.effects import effect_logits, solve_effects
from fedsim.statistics.moments import measure
from fedsim.statistics.sides import hidden_among, solve_sides
from fedsim.tasks import TASKS
from fedsim.tasks.findings.counting import by_patient, finding_counts
from fedsim.tasks.findings.readout import sides_of
from fedsim.tasks.findings.scores import STEPS, FindingScores
from fedsim.tasks.findings.tallies import _estimated


def site(rng, n=200, share=0.3, gap=1.0, shift=0.0):
    truth = (rng.random(n) < share).astype(int)
    return truth, 1 / (1 + np.exp(-rng.normal(gap * truth + shift)))


def counts(truth, given, patients=None, floor=1):
    patients = np.arange(len(truth)) if patients is None else patients
    own = {"mass": finding_counts(truth, given, patients, 0, floor)}
    return FindingCounts(cases=len(truth), patients=len({*patients}), findings=own)


def row(*parts):
    return FindingScores(parts).overall()["findings"]["mass"]


@pytest.mark.parametrize("share", [0.1, 0.9])
def test_the_scores_are_scikit_learns_on_the_cases_in_which_a_finding_is_known(share):
    truth, given = site(np.random.default_rng(0), share=share)
    given = given.round(1)  # So there are ties.
    truth[::7] = -1
    known, found = truth >= 0, row(counts(truth, given))
    assert found["finding_auroc"] == pytest.approx(roc_auc_score(truth[known], given[known]))
    precision = average_precision_score(truth[known], given[known])
    assert found["average_precision"] == pytest.approx(precision)
    assert (found["present"], found["absent"]) == ((truth == 1).sum(), (truth == 0).sum())
    assert found["sensitivity"] == pytest.approx((given[truth == 1] >= 0.5).mean())
    assert found["specificity"] == pytest.approx((given[truth == 0] < 0.5).mean())


def test_knowing_only_the_site_scores_chance():
    rng = np.random.default_rng(0)
    sites = [site(rng, 2000, 0.05, 0, -3), site(rng, 2000, 0.8, 0, 3)]
    assert roc_auc_score(*map(np.concatenate, zip(*sites, strict=True))) > 0.8
    assert row(*(counts(*each) for each in sites))["finding_auroc"] == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize(("share", "images"), [(0.2, 1), (0.85, 1), (0.3, 4)])
def test_the_interval_holds_the_true_auroc(share, images):
    rng, hits, widths = np.random.default_rng(1), 0, []
    for _ in range(100):
        truth, given = (np.repeat(each, images) for each in site(rng, 120, share))
        patients = np.repeat(np.arange(120), images)
        low, high = row(counts(truth, given, patients))["intervals"]["finding_auroc"]
        hits += low < 0.7602 < high  # For two normals that lie one deviation apart.
        widths.append(high - low)
    assert hits >= 91
    assert np.mean(widths) < 0.33


@pytest.mark.parametrize("share", [0.1, 0.6])
def test_the_interval_holds_the_true_average_precision(share):
    rng = np.random.default_rng(0)
    true = average_precision_score(*site(rng, 200_000, share))
    ends = (
        row(counts(*site(rng, 150, share)))["intervals"]["average_precision"] for _ in range(100)
    )
    assert sum(low < true < high for low, high in ends) >= 92


def test_a_side_under_the_floor_is_not_ranked_or_counted_by_patient():
    truth, given, patients = np.array([1] * 4 + [0] * 8), np.linspace(0, 1, 12), np.arange(12) // 2
    few = finding_counts(truth, given, patients, 0, floor=3)
    assert (few.auroc, few.average_precision, few.draws.ordered) == (None, None, None)
    assert by_patient(truth, given, patients, 3) is None
    assert finding_counts(truth, given, patients, 0, floor=2).auroc == 0


def test_a_rare_finding_does_not_swing_the_mean():
    truth, given = site(np.random.default_rng(0))
    part, rare = counts(truth, given), (given == given.min()).astype(int)
    both = part.findings | {"rare": counts(rare, given).findings["mass"]}
    scores = FindingScores([part.model_copy(update={"findings": both})]).overall()
    assert scores["findings"]["rare"]["finding_auroc"] == 0
    assert scores["finding_auroc"] == pytest.approx(roc_auc_score(truth, given))


def test_a_tally_with_noise_gives_about_the_auroc_inside_its_interval():
    rng, hits, values = np.random.default_rng(0), 0, []
    for _ in range(100):
        truth, given = site(rng, 300, shift=-0.5)
        bins = [np.histogram(given[truth == side], [*STEPS, 1])[0] for side in (0, 1)]
        own = {"mass": _estimated(rng.normal(bins, 4), 16)}
        found = row(FindingCounts(cases=300, patients=300, noise={"outcomes": 16}, findings=own))
        low, high = found["intervals"]["finding_auroc"]
        hits += low < 0.7602 < high
        values.append(found["finding_auroc"])
    assert hits >= 93
    assert np.mean(values) == pytest.approx(0.7602, abs=0.025)


def test_a_findings_discriminant_is_that_of_two_classes():
    torch.manual_seed(0)
    sites, truth = torch.arange(90) % 2, (torch.rand(90) < 0.3).long()
    features = torch.randn(90, 5) + truth[:, None] + 3 * sites[:, None]
    cells = measure(features, 2 * sites + truth, 4)
    sums = cells.counts.view(2, 1, 2), cells.means.view(2, 1, 2, 5)
    (ours,), (theirs,) = (
        solve_sides(measure(features, sites, 2), *sums, [20]),
        solve_effects(cells, 2, [20]),
    )
    weights = torch.eye(2)[sites]
    odds = effect_logits(theirs, features, weights).diff(dim=1)
    torch.testing.assert_close(effect_logits(ours, features, weights), odds, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_no_difference_between_the_sums_that_leave_is_one_of_under_three_cases(seed):
    truth = torch.rand(40, 4, generator=torch.Generator().manual_seed(seed)).lt(0.3).long()
    truth[:, 1] = truth[:, 0]
    truth[0, 1], truth[1:3, 2] = 1 - truth[0, 0], -1  # One case apart, and two unknown.
    members = torch.cat([torch.ones(40, 1), sides_of(truth).flatten(1)], dim=1)

    def gives_away(own):
        rank = np.linalg.matrix_rank
        return any(
            rank(np.delete(own, pair, 0)) < rank(own) for pair in combinations(range(len(own)), 2)
        )

    kept = hidden_among(members, 3)
    assert gives_away(members.numpy())
    assert not gives_away(members[kept].numpy())
    assert kept.sum() >= 37


def test_a_finding_without_sums_is_never_reported():
    features, none = torch.randn(9, 5), torch.zeros(1, 1, 2)
    whole = measure(features, torch.zeros(9, dtype=torch.long), 1)
    (solution,) = solve_sides(whole, none, torch.zeros(1, 1, 2, 5), [20])
    assert (0.008 * effect_logits(solution, features, torch.ones(9, 1))).sigmoid().max() < 1e-6


def test_two_faultless_rankings_of_a_few_cases_are_not_known_to_be_equal():
    areas = FindingScores([counts(*site(np.random.default_rng(0), 30, gap=9))]).counted()
    low, high = areas.gains(areas)[1].interval
    assert areas.value() == 1
    assert low < -0.05 < 0.05 < high


def test_an_estimated_headline_names_the_findings_that_it_leaves_out():
    histograms = {"mass": np.full((2, len(STEPS)), 20.0), "hernia": np.ones((2, len(STEPS)))}
    own = {name: _estimated(each, 9) for name, each in histograms.items()}
    tallied = FindingCounts(cases=320, patients=320, noise={"outcomes": 9}, findings=own)
    (remark,) = TASKS["multilabel"].remarks_on_estimates(FindingScores([tallied]).overall())
    assert remark.startswith("Left out of the means over findings: hernia.")
