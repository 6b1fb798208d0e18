import pytest
import torch
from torch.nn.functional import one_hot
from torch.testing import assert_close

from fedsim.statistics import effects
from fedsim.statistics.discriminant import discriminant_logits, solve_discriminant
from fedsim.statistics.effects import effect_logits, log_priors, solve_effects
from fedsim.statistics.moments import measure

FEATURES = 40


def draw(counts, means, seed):
    """Cases about `means` [sites, classes, f], with their sites and classes."""
    cells = torch.arange(counts.numel()).repeat_interleave(counts.flatten())
    noise = torch.randn(len(cells), FEATURES, generator=torch.Generator().manual_seed(seed))
    return means.flatten(0, 1)[cells] + noise, cells // counts.shape[1], cells % counts.shape[1]


def world(sites, classes, scanner, disease):
    generator = torch.Generator().manual_seed(0)
    looks, signs = (torch.randn(n, FEATURES, generator=generator) for n in (sites, classes))
    return scanner * looks[:, None] + disease * signs


def solve(counts, means, trust=200.0):
    features, site, label = draw(counts, means, 1)
    cells = measure(features, site * counts.shape[1] + label, counts.numel())
    return solve_effects(cells, len(counts), [trust])[0]


def recalls(answer, means):
    """[sites, classes], on new cases."""
    features, site, label = draw(torch.full(means.shape[:2], 500), means, 2)
    right = answer(features, one_hot(site).float()).argmax(1) == label
    return right.float().view(*means.shape[:2], -1).mean(2)


def by_site(solution):
    return lambda features, weights: effect_logits(solution, features, weights)


def test_a_class_is_not_recognised_by_the_site_where_it_is_common():
    counts, means = torch.tensor([[190, 10], [10, 190]]), world(2, 2, scanner=0.5, disease=0.25)
    features, _, label = draw(counts, means, 1)
    blind = solve_discriminant(measure(features, label, 2), 0.1)
    assert recalls(lambda x, _: discriminant_logits(blind, x), means).min() < 0.4
    assert recalls(by_site(solve(counts, means)), means).min() > 0.65


def test_a_site_gets_a_class_that_it_never_saw():
    counts, means = torch.tensor([[99, 99, 99], [99, 99, 0]]), world(2, 3, scanner=2, disease=0.6)
    assert recalls(by_site(solve(counts, means)), means)[1, 2] > 0.9


def test_the_answer_survives_being_taken_for_another_site():
    counts, means = torch.full((2, 2), 200), world(2, 2, scanner=3, disease=0.4)
    solution = solve(counts, means)
    assert recalls(lambda x, p: effect_logits(solution, x, p.flip(1)), means).min() > 0.85


def test_with_little_trust_in_others_a_site_keeps_what_is_its_own():
    counts, means = torch.tensor([[300, 300], [60, 60]]), world(2, 2, scanner=1, disease=0.5)
    means[1] = means[1].flip(0)  # Here the two classes look the other way round.
    own, borrowed = (recalls(by_site(solve(counts, means, t)), means)[1] for t in (20.0, 1e4))
    assert own.min() > 0.9 > 0.2 > borrowed.max()


def test_sites_without_a_common_class_keep_to_their_own():
    counts, means = torch.tensor([[50, 50, 0, 0], [0, 0, 50, 50]]), world(2, 4, 5, disease=0.6)
    assert recalls(by_site(solve(counts, means)), means)[counts > 0].min() > 0.9


def test_a_rare_class_is_answered_about_as_often_as_a_common_one(monkeypatch):
    counts, means = torch.tensor([[300, 5]]), world(1, 2, scanner=0, disease=0.3)
    refunded = recalls(by_site(solve(counts, means)), means)
    monkeypatch.setattr(effects, "_NOISE_REFUND", 0.0)
    assert refunded[0, 1] > recalls(by_site(solve(counts, means)), means)[0, 1] + 0.15


def test_the_noise_of_a_mean_is_what_simulation_gives():
    counts = torch.tensor([[30.0, 4, 0], [5, 60, 9]], dtype=torch.float64)
    draws = torch.randn(6, 20_000, generator=torch.Generator().manual_seed(0)).double()
    fit = effects._fit(counts, draws / counts.view(6, 1).clamp(min=1).sqrt(), 20.0)
    assert_close(fit.means.var(1), fit.noise, rtol=0.04, atol=0)


@pytest.mark.parametrize("counts", [[[1, 1]], [[3]], [[1, 0], [0, 1]]])
def test_the_smallest_federations_have_a_solution(counts):
    counts = torch.tensor(counts)
    means = world(*counts.shape, scanner=1, disease=1)
    assert all(tensor.isfinite().all() for tensor in solve(counts, means).values())


def test_priors_hold_back_only_what_a_site_hardly_saw():
    unseen, rare, common, commonest = log_priors(torch.tensor([0.0, 3, 100, 5000])).exp().tolist()
    assert unseen == pytest.approx(0.1)
    assert unseen < rare < 0.95 * commonest < common
