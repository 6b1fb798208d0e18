import numpy as np
import pytest
import torch

from fedsim.statistics.drift import measure_shift
from fedsim.statistics.familiarity import solve_familiarity
from fedsim.statistics.moments import measure

WIDTH, TAUGHT = 200, [300, 300]
CENTRES = np.random.default_rng(0).normal(size=(2, WIDTH))


def draw(rng, centre, patients, each=1, alike=0.0):
    """`alike` is the share of the variance that a patient's images have in common."""
    own = rng.normal(size=(patients, WIDTH)).repeat(each, 0)
    noise = alike**0.5 * own + (1 - alike) ** 0.5 * rng.normal(size=own.shape)
    return centre + noise, np.arange(patients).repeat(each)


@pytest.fixture(scope="module")
def known():
    rng = np.random.default_rng(1)
    styles = np.concatenate([draw(rng, centre, 300)[0] for centre in CENTRES])
    sites = torch.arange(2).repeat_interleave(300)
    return solve_familiarity(measure(torch.from_numpy(styles), sites, 2))


def alarms(known, month, **options):
    rng = np.random.default_rng(2)
    shifts = (measure_shift(known, TAUGHT, *month(rng), **options) for _ in range(200))
    return np.mean([shift.verdict == "changed" for shift in shifts])


def test_the_shift_is_the_mean_cosine_between_different_patients():
    plain = {"means": torch.zeros(1, 8), "scale": torch.ones(8), "directions": torch.zeros(8, 0)}
    styles = np.random.default_rng(0).normal(0.5, size=(9, 8))
    patients = np.array([0, 0, 0, 1, 2, 2, 3, 4, 5])
    units = styles[:, :4] / np.linalg.norm(styles[:, :4], axis=1, keepdims=True)
    pairs = [(p, q) for p in range(6) for q in range(6) if p != q]
    mean = np.mean([(units[patients == p] @ units[patients == q].T).mean() for p, q in pairs])
    assert measure_shift(plain, [50], styles, patients).value == pytest.approx(mean)


@pytest.mark.parametrize(("patients", "each"), [(30, 1), (5, 6), (400, 1)])
def test_a_sites_own_patients_seldom_raise_an_alarm(known, patients, each):
    assert alarms(known, lambda rng: draw(rng, CENTRES[0], patients, each, 0.6)) <= 0.05


def test_a_shift_that_no_single_image_shows_is_found_in_thirty(known):
    moved = CENTRES[0] + np.random.default_rng(3).normal(0, 0.3, WIDTH)
    assert alarms(known, lambda rng: draw(rng, moved, 30)) >= 0.95


def test_another_mix_of_classes_is_no_change_though_as_large_a_step_of_a_scanner_is():
    rng = np.random.default_rng(5)
    disease, scanner = rng.normal(0, 0.5, (2, WIDTH))

    def cases(rng, n, share):
        return rng.normal(size=(n, WIDTH)) + (rng.random((n, 1)) < share) * disease

    styles = torch.from_numpy(cases(rng, 600, 0.3))
    known = solve_familiarity(measure(styles, torch.arange(2).repeat(300), 2))
    assert alarms(known, lambda rng: (cases(rng, 30, 0.9), np.arange(30))) <= 0.05
    assert alarms(known, lambda rng: (cases(rng, 30, 0.3) + 0.6 * scanner, np.arange(30))) >= 0.95


def test_the_scanners_of_two_sites_may_be_mixed(known):
    rng = np.random.default_rng(4)
    styles = np.concatenate([draw(rng, CENTRES[0], 75)[0], draw(rng, CENTRES[1], 25)[0]])
    shift = measure_shift(known, TAUGHT, styles, np.arange(100))
    assert (shift.verdict, shift.sites) == ("familiar", pytest.approx([0.75, 0.25], abs=0.03))


def test_patients_without_ids_are_known_by_their_neighbouring_files(known):
    def month(rng):
        return draw(rng, CENTRES[0], 3, 10, 0.4)[0], np.arange(30)

    assert alarms(known, month) > 0.9
    assert alarms(known, month, named=False) <= 0.05
