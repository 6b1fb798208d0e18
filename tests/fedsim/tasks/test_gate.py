from types import SimpleNamespace

import pytest
import torch

from fedsim.protocol import Scope
from fedsim.tasks import TASKS
from fedsim.tasks.base import Outlined
from fedsim.tasks.segmentation import overlaps

TASK, NAMES = TASKS["segmentation"], ["lesion", "organ"]
each_shape = pytest.mark.parametrize("size", [(8, 8), (4, 4, 4)], ids=["image", "volume"])


def case(lesion, *sure, organ=0.6, size=(8, 8)):
    """The organ is always there. Each candidate is so `sure` of a lesion, there or not."""
    truth, probabilities = torch.zeros(64, dtype=torch.uint8), torch.zeros(len(sure), 3, 64)
    truth[:8], truth[8:16] = lesion, 2
    probabilities[:, 1, :8], probabilities[:, 2, 8:16] = torch.tensor(sure)[:, None], organ
    probabilities[:, 0] = 1 - probabilities.sum(1)
    shaped = truth.view(size), probabilities.unflatten(2, size)
    return Outlined(*shaped, lambda own: own.argmax(0), None)


def validated(cases, candidates=1):
    return TASK.validate(SimpleNamespace(classes=NAMES, masks=lambda _: cases), NAMES, candidates)


def choose(replies, lesions=9):
    """At a site with nine training cases, so many of which have a lesion."""
    train = {"lesion": lesions, "organ": 9}
    return TASK.choose(replies, [SimpleNamespace(taught=NAMES, train=train, splits={"train": 9})])


def drawn(validation, own):
    model = TASK.chosen_tensors(validation, NAMES)
    answer = TASK.finished(own.probabilities[:, None], model)[validation.candidate, 0]
    torch.testing.assert_close(answer.sum(0), torch.ones_like(answer[0]))
    return answer.argmax(0)


@each_shape
def test_each_structure_gets_its_own_threshold(size):
    ill, healthy = case(True, 0.97, size=size), case(False, 0.75, size=size)
    validation = choose([validated([ill, healthy])])
    assert validation.gate == {"lesion": 0.9, "organ": 0}
    for own in (ill, healthy):
        assert torch.equal(drawn(validation, own), own.truth.long())


@each_shape
def test_the_validation_scores_are_those_of_the_gated_model(size):
    sure = {True: [0.99, 0.97, 0.96, 0.6], False: [0.98, 0.85, 0.85, 0.1]}
    cases = [case(ill, each, size=size) for ill in sure for each in sure[ill]]
    validation = choose([validated(cases)])
    found = overlaps.of_each([(own.truth, drawn(validation, own)) for own in cases], 2)
    table = dict(zip(NAMES, overlaps.summed_overlaps(found), strict=True))
    assert (overlaps.dice(table), overlaps.false_alarm_rate(table)) == (0.875, 0.25)
    assert validation.scores == {"dice": 0.875, "false_alarm_rate": 0.25, "n": 8}


def test_a_site_without_healthy_cases_gets_the_threshold_that_the_others_found():
    only_ill, mixed = (
        validated([case(True, 0.97)]),
        validated([case(True, 0.99), case(False, 0.75)]),
    )
    assert choose([only_ill]).gate["lesion"] == 0
    assert choose([only_ill, mixed]).gate["lesion"] == 0.9


def test_healthy_training_cases_call_for_a_gate_that_passes_every_validation_case():
    assert choose([validated([case(True, 0.97)])], lesions=8).gate == {"lesion": 0.7, "organ": 0}


def test_one_false_outline_does_not_shut_out_all_lesions():
    validation = choose([validated([case(False, 0.99), *[case(True, 0.85)] * 9])])
    assert validation.scores["dice"] == 1


def test_a_structure_that_no_validation_case_has_is_not_shut_out():
    assert choose([validated([case(False, 0.97)])]).gate["lesion"] == 0


def test_the_first_candidate_serves_if_no_site_answers():
    assert choose([]) == (0, {"dice": None, "false_alarm_rate": None, "n": 0}, {})


def test_without_validation_cases_nothing_is_shut_out():
    validation = choose([validated([], candidates=2)], lesions=8)
    assert (validation.candidate, validation.gate) == (0, {"lesion": 0, "organ": 0})


def test_a_model_that_was_stored_without_a_gate_answers_as_it_did():
    probabilities = case(False, 0.51).probabilities[:, None]
    assert TASK.finished(probabilities, {}) is probabilities


def test_a_small_site_does_not_pay_for_the_gain_of_a_large_one():
    large = validated([*[case(True, 0.9, 0.9)] * 7, *[case(True, 0.1, 0.9)] * 3], 2)
    small = validated([case(True, 0.9, 0.1)], 2)
    assert [choose(sites).candidate for sites in ([large], [large, small])] == [1, 0]


def test_sums_that_leave_out_a_candidate_or_a_threshold_are_refused():
    site = SimpleNamespace(taught=NAMES, validation={"organ": 1}, splits={"validation": 1})
    scope, reply = Scope(sites=["a"], groups=["a"], classes=NAMES), validated([case(False, 0.6)])
    assert TASK.check_validated(reply, site, scope, 1) == 1
    short = reply.model_copy(
        update={"candidates": [{n: e[1:] for n, e in reply.candidates[0].items()}]}
    )
    for wrong, candidates in ((reply, 2), (short, 1)):
        with pytest.raises(ValueError, match="each candidate under each threshold"):
            TASK.check_validated(wrong, site, scope, candidates)
