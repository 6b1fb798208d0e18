"""Inside a step the host never waits for the device, so it can prepare the next one meanwhile.

A round may wait a few times. So more steps over the same cases must bring no further wait.
"""

from collections import Counter

import numpy as np
import pytest
import torch

import fedsim
from fedsim.backbone import Cases, upload
from fedsim.methods.registry import method_type
from fedsim.methods.trained import TrainedMethod
from fedsim.privacy.curator import Curator
from fedsim.privacy.patients import patients_of
from fedsim.training.contrast import contrast_loss
from tests.devices.forms import PLAIN
from tests.devices.pretend import pretend
from tests.fedsim import teaching
from tests.helpers import SIDE, write_masked_site, write_site

TRAINED = {
    name: form
    for name, form in PLAIN.items()
    if issubclass(method_type(form["method"], form["task"]), TrainedMethod)
}
TRAINED["routed-segmentation"] = PLAIN["routed-segmentation"] | {
    "train.repeats": 2,
    "train.dropout": 0.1,
}


def cases_on_the_device(backbone, seed, labels, task="classification"):
    labels, generator = torch.tensor(labels), torch.Generator().manual_seed(seed)
    images = torch.rand(len(labels), 3, SIDE, SIDE, generator=generator)
    frozen = backbone.encode(images.to(backbone.device))

    def load(chosen):
        return frozen.select(upload(torch.tensor(chosen), backbone.device))

    if task == "classification":
        return Cases(labels, load)
    if task == "multilabel":
        return Cases(torch.stack([1 - labels, labels], dim=1), load)
    masks = (3 * images[:, 0]).long()
    return Cases(torch.zeros_like(labels), load, masks.__getitem__, outlined=[True, True, False])


@pytest.fixture
def added_waits(backbone, monkeypatch):
    """Those that come with several batches in place of one, by module and line."""
    monkeypatch.setattr(teaching, "make_cases", cases_on_the_device)
    monkeypatch.setattr("fedsim.training.routing._STEPS", 1)

    def waits(form, batch_size):
        values = form | {"train.epochs": 1, "train.batch_size": batch_size}
        values |= {"meta.rounds_per_epoch": 2} if form["method"] == "dcrm-vit" else {}
        method = teaching.make_method(backbone, form["method"], **values)
        with pretend("cuda") as gpu:
            backbone.to(gpu.device)
            gpu.waits.clear()
            teaching.teach(backbone, method, held_out=(0, 1, 0, 1))
        assert gpu.waits  # The result is fetched, at the least.
        return gpu.waits

    return lambda form: waits(form, 3) - waits(form, 32)


@pytest.mark.parametrize("form", TRAINED)
def test_no_step_of_training_or_validation_waits(added_waits, form):
    assert added_waits(TRAINED[form]) == {}


def test_a_loss_that_reads_a_value_is_caught(added_waits, monkeypatch):
    def reading(terms, *rest):
        return contrast_loss(terms, *rest) * bool(terms["positive"])

    monkeypatch.setattr("fedsim.methods.dk_ddil.loss.contrast_loss", reading)
    assert added_waits(TRAINED["dk-ddil-classification"]).total() == 4


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", "segmentation"])
def test_nor_does_fetching_a_batch_from_a_sites_cache(tiny, tmp_path, monkeypatch, task):
    if task == "classification":
        write_site(tmp_path / "data" / "north", {"red": 10, "green": 10})
    else:
        write_masked_site(tmp_path / "data" / "north", {"red": 1}, cases=10)
    train, waits = TrainedMethod.train, {3: Counter(), 32: Counter()}

    def counted(method, *arguments):
        gpu.waits.clear()
        result = train(method, *arguments)
        waits[method.settings.train.batch_size] += gpu.waits
        return result

    monkeypatch.setattr(TrainedMethod, "train", counted)
    for size in waits:
        settings = tiny | {"train.epochs": 1, "train.batch_size": size}
        settings |= {"train.repeats": 1} if task == "segmentation" else {}
        with pretend("cuda") as gpu:
            fedsim.simulate(tmp_path / "data", task=task, settings=settings, cache=f"cache{size}")
    assert waits[32]
    assert waits[3] - waits[32] == {}


def test_a_private_step_waits_once_however_many_patients_it_has(backbone):
    """The gradients are clipped and given their noise on the host."""
    values = {"privacy.epsilon": 8, "train.epochs": 1, "train.batch_size": 16}
    method, turn = teaching.make_method(backbone, "finetune", **values), teaching.first_turn(1)
    with pretend("cuda") as gpu:
        cases = cases_on_the_device(backbone.to(gpu.device), 0, [0] * 6 + [1] * 3)

        def waits(owners):
            gpu.waits.clear()
            patients = patients_of(cases, owners, Curator(1.0))
            method.train_privately(turn, backbone, patients, method.send(turn, [], {}))
            return gpu.waits.copy()

        one, nine = waits(np.zeros(9)), waits(np.arange(9))
    assert nine == one
    assert [n for place, n in nine.items() if place.startswith("fedsim.privacy")] == [1]
