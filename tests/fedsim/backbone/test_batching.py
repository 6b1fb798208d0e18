from dataclasses import replace

import pytest
import torch

from fedsim.backbone import batch_size_for, batching, choose_device, device, halving
from tests.fedsim.teaching import make_cases


def fitting(most, tried):
    def work(part):
        tried.append(len(part))
        if len(part) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return list(part)

    return work


def test_a_batch_that_does_not_fit_is_halved_and_stays_so():
    tried = []
    parts = list(halving(fitting(3, tried), range(10)))
    assert parts == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]
    assert tried == [10, 5, 3, 3, 3, 1]


def test_a_single_case_that_does_not_fit_is_a_memory_error():
    with pytest.raises(MemoryError):
        list(halving(fitting(0, []), range(4)))


def test_other_errors_are_not_tried_again():
    def work(part):
        tried.append(part)
        raise RuntimeError("shapes differ")

    tried = []
    with pytest.raises(RuntimeError, match="shapes"):
        list(halving(work, [1, 2]))
    assert tried == [[1, 2]]


def test_on_a_gpu_the_batch_follows_the_free_memory(backbone, monkeypatch):
    sizes = []
    for free in (0, 2**20, 2**22, 2**40):
        monkeypatch.setattr(batching, "free_memory", lambda _, free=free: free)
        sizes.append(batch_size_for(backbone))
    assert (sizes[0], sizes[2], sizes[3]) == (1, 4 * sizes[1], 256)


def test_torch_takes_no_more_threads_than_a_quota_leaves(monkeypatch):
    asked = []
    monkeypatch.setattr(device, "usable_cores", lambda: 3)
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    for threads in (2, 64):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        choose_device("cpu")
    assert asked == [3]


def test_a_pass_without_gradients_sees_every_case_once_though_memory_runs_out(backbone):
    cases, tried = replace(make_cases(backbone, 0, [0, 1, 2, 0, 1, 2, 0]), at_once=4), []
    parts = cases.each(lambda _, labels: fitting(3, tried)(labels.tolist()))
    assert list(parts) == [[0, 1], [2, 0], [1, 2], [0]]
    assert tried == [4, 2, 2, 2, 1]
