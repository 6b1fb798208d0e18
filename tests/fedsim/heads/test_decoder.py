from dataclasses import replace

import pytest
import torch
from torch.nn.functional import interpolate
from torch.utils._python_dispatch import TorchDispatchMode

from fedsim.backbone.cases import Cases, joined
from fedsim.heads.decoder import decode, mix_masks, shrunk
from fedsim.methods.base import Contribution, Turn
from fedsim.methods.routed.masks import RoutedMasks, RoutedMaskSettings
from fedsim.protocol import BackboneShape, Scope
from fedsim.tasks.segmentation.readout import MaskReadout
from tests.fedsim.teaching import everything, make_method, predict, scope_of, teach


def shape_of(grid):
    return BackboneShape(width=4, depth=1, top_blocks=1, grid=grid, tokens=5)


def readout(grid=(2, 2), **decoder):
    return MaskReadout(RoutedMaskSettings(decoder=decoder), shape_of(grid))


@pytest.mark.parametrize(
    ("size", "sides"),
    [((224, 224), (128, 128)), ((16, 16), (16, 16)), ((5, 130, 37), (5, 112, 20))],
)
def test_shrinking_is_torchs_area_interpolation(size, sides):
    pixels = torch.rand(2, 3, *size, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(shrunk(pixels, sides), interpolate(pixels, sides, mode="area"))


@pytest.mark.parametrize("size", [(3, 120, 120), (1, 4, 120, 8)], ids=["image", "volume"])
@pytest.mark.parametrize("unet", [False, True])
def test_the_decoder_pools_no_input_adaptively_which_mps_cannot(size, unet):
    pooled, grid = [], (2,) * (len(size) - 1)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if "adaptive" in str(operation):
                pooled.append(args[0].device.type)
            return operation(*args, **kwargs or {})

    # The meta device stands for the accelerator. What stays on the CPU does no harm.
    decoder = {name: each.to("meta") for name, each in readout(grid, unet=unet).new(["a"]).items()}
    tokens, pixels = torch.empty(1, 2 ** len(grid), 4).to("meta"), torch.empty(1, *size).to("meta")
    with Watch():
        logits = decode(decoder, tokens, tokens, pixels, grid)
    assert logits.shape == (1, 2, *size[1:])
    assert "meta" not in pooled


@pytest.mark.parametrize("weight", [0.0, 0.3, 1.0])
def test_a_decoder_has_no_say_on_a_structure_that_it_does_not_know(weight):
    """Three pixels: background, the first structure, and the second, which one decoder lacks."""
    answers = torch.eye(3)[None], torch.tensor([[[1.0, 0, 1], [0, 1, 0]]])
    channels, weights = [torch.arange(3), torch.arange(2)], torch.tensor([[weight, 1 - weight]])
    none = torch.arange(0)

    def mixed(unknown):
        return mix_masks(lambda d, own: answers[d][own], weights, channels, [none, unknown], (3, 3))

    torch.testing.assert_close(mixed(torch.tensor([2])), answers[0])
    assert mixed(none)[0, :, 2].tolist() == pytest.approx([1 - weight, 0, weight])


def test_a_foreign_decoder_takes_nothing_from_a_sites_own_structure():
    answers = torch.tensor([[[0.0], [1]]]), torch.tensor([[[0.1], [0.9]]])
    channels, unknown = torch.tensor([[0, 2], [0, 1]]), torch.tensor([[1], [2]])
    weights = torch.tensor([[0.0, 1]])
    mixed = mix_masks(lambda d, own: answers[d][own], weights, channels, unknown, (3, 1))
    assert mixed.flatten().tolist() == pytest.approx([0, 0.9, 0.1])


def sure(labels):
    return 30.0 * torch.nn.functional.one_hot(torch.tensor([labels]), 3).movedim(-1, 1)


def test_pooled_cases_punish_a_structure_only_where_the_site_teaches_it():
    mask = torch.tensor([[[0, 1], [0, 0]]])
    sites = [
        Cases(torch.zeros(1), None, lambda _: mask, outlined)
        for outlined in ([True, True], [True, False])
    ]
    cases = joined(sites)
    loss, answer = readout().loss(cases), sure([[0, 1], [2, 2]])
    assert loss(answer, cases.masks([0])) > 10
    assert loss(answer, cases.masks([1])) < 0.01
    assert loss(sure([[0, 2], [2, 2]]), cases.masks([1])) > 5


def test_a_site_keeps_what_it_received_of_a_structure_that_it_does_not_teach():
    mask, received = torch.tensor([[[0, 1], [0, 0]]]), sure([[0, 0], [2, 2]])
    loss = readout().loss(Cases(torch.zeros(1), None))

    def cost(answer):
        now, before = (lambda _: sure(answer)), (lambda _: received)
        return readout().site_loss(loss, now, before, mask, torch.tensor([0]))

    assert cost([[0, 1], [2, 2]]) < 0.01
    assert cost([[0, 1], [0, 0]]) > 5
    assert cost([[2, 1], [2, 2]]) > 5


def test_a_site_starts_from_the_latest_one_that_taught_all_its_structures():
    settings = RoutedMaskSettings(
        task="segmentation", fusion={"warm_start": True, "enabled": False}
    )
    method, names = RoutedMasks(settings, shape_of((2, 2))), ["green", "red"]
    scope = Scope(sites=list("abc"), groups=list("abc"), classes=names)

    def sent(classes, earlier):
        return method.send(Turn("c", 3, 1, classes, [5] * len(classes), 5, scope), earlier, {})

    def taught(site, classes, value):
        tensors = {name: each + value for name, each in sent(classes, []).items()}
        return Contribution(site, site, classes, [5] * len(classes), 5, tensors)

    both, red = taught("a", names, 1), taught("b", ["red"], 2)
    torch.testing.assert_close(sent(names, [both, red]), both.tensors)
    torch.testing.assert_close(sent(["red"], [both, red]), red.tensors)


@pytest.mark.parametrize(("cases", "times"), [(5, 3), (100, 2), (150, 1), (5000, 1)])
def test_a_small_site_goes_over_its_cases_again_within_an_epoch(cases, times):
    settings = RoutedMaskSettings(task="segmentation", train={"epochs": 2, "repeats": 3})
    turn = Turn("a", 1, 2, ["red"], [cases], cases, scope_of(1))
    starts, ends = zip(*RoutedMasks(settings, shape_of((2, 2))).passes(turn), strict=True)
    edges = torch.linspace(0.5, 1, times + 1).tolist()
    assert (starts, ends) == (pytest.approx(edges[:-1]), pytest.approx(edges[1:]))


def test_each_candidate_shares_the_weight_as_it_says(backbone):
    method = make_method(backbone, task="segmentation", **{"train.epochs": 1, "train.repeats": 1})
    taught, grid = teach(backbone, method), method.candidates()
    frozen = everything(taught.data[0])
    answers = predict(backbone, method, taught.parts, grid, frozen).probabilities
    assert not torch.allclose(answers[0], answers[-1], atol=1e-3)
    for answer, candidate in zip(answers, grid, strict=True):
        alone = predict(backbone, method, taught.parts, [candidate], frozen)
        torch.testing.assert_close(alone.probabilities[0], answer)
    # With all weight on the latest site, the adapter of the first one is unused.
    first, latest = taught.parts
    blank = replace(first, tensors=first.tensors | {"adapter.A": 0 * first.tensors["adapter.A"]})
    others = predict(backbone, method, [blank, latest], grid, frozen).probabilities
    torch.testing.assert_close(others[-1], answers[-1])
    assert not torch.equal(others[0], answers[0])


@pytest.mark.parametrize("grid", [(2, 2), (1, 2, 2)], ids=["image", "volume"])
def test_a_new_unet_already_answers_differently_for_each_structure(grid):
    decoder, generator = readout(grid, unet=True).new(["front", "back"]), torch.Generator()
    tokens = torch.randn(1, 4, 4, generator=generator)
    pixels = torch.rand(1, 3 if len(grid) == 2 else 1, *[8] * len(grid), generator=generator)
    logits = decode(decoder, tokens, tokens, pixels, grid)
    assert (logits[:, 1] - logits[:, 2]).std() > 0.1
    assert (logits.argmax(1) == 0).float().mean() > 0.5
