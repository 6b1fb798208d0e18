"""The pretend device refuses and counts what a real one would."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fedsim.backbone import choose_device, upload
from tests.devices.pretend import DeviceError, pretend

REFUSED = {
    "sum": lambda x: x + torch.ones(3),
    "view": lambda x: x[None].T.detach() * torch.ones(3),
    "stack": lambda x: torch.stack([x.sum(), torch.tensor(1.0)]),
    "layer": lambda x: torch.nn.Linear(3, 1)(x),
    "numpy": lambda x: x.numpy(),
    "index": lambda x: torch.ones(3)[x.long()],
    "gather": lambda x: x.gather(0, torch.tensor([0])),
    "in place": lambda x: torch.zeros(()).add_(x.sum()),
    "generator": lambda x: x.uniform_(generator=torch.Generator()),
    "gradient": lambda x: setattr(x, "grad", torch.ones(3)),
    "thread": lambda x: ThreadPoolExecutor(1).submit(lambda: x + torch.ones(3)).result(),
}
WAITING = {
    "float": lambda x: float(x.sum()),
    "bool": lambda x: bool(x.any()),
    "cpu": lambda x: x.cpu().numpy(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "list": lambda x: x[[0, 2]],
    "plain upload": lambda x: torch.ones(3).to(x),
    "constant": lambda x: x.new_tensor([1.0]),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_it_refuses(fault):
    REFUSED[fault](torch.ones(3))
    with pretend("cuda"), pytest.raises(DeviceError):
        REFUSED[fault](torch.ones(3, device="cuda"))


def test_only_mps_refuses_float64():
    with pretend("cuda"):
        assert torch.ones(3, device="cuda").double().is_cuda
    with pretend("mps"), pytest.raises(DeviceError, match="float64"):
        torch.ones(3, device="mps").double()


@pytest.mark.parametrize("wait", WAITING)
def test_it_counts_a_wait(wait):
    with pretend("cuda") as gpu:
        WAITING[wait](torch.ones(3, device="cuda"))
    assert gpu.waits.total() == 1


def test_a_layer_learns_on_it_without_a_wait():
    with pretend("cuda") as gpu:
        layer = torch.nn.Linear(3, 1).to(choose_device("auto"))
        optimiser, losses = torch.optim.AdamW(layer.parameters(), 0.01), []
        gpu.waits.clear()
        for _ in range(2):
            losses.append((layer(upload(torch.ones(3), gpu.device)) - torch.tensor(9.0)).square())
            losses[-1].backward()
            torch.nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
            optimiser.step()
        assert not gpu.waits
        assert layer.weight.grad.device == gpu.device
        assert losses[1] < losses[0]
