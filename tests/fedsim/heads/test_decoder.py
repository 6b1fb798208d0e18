from dataclasses import replace

import pytest
import torch
from torch.nn.functional import interpolate
from torch.utils._python_dispatch import TorchDispatchMode

from fedsim.backbone.cases import Cases, joined
from fedsim.heads.decoder import decode, dropped, mix_masks, shrunk
from fedsim.heads.unet import unet_features
from fedsim.methods.base import Contribution, Turn
from fedsim.methods.routed import masks
from fedsim.methods.routed.masks import RoutedMasks, RoutedMaskSettings
from fedsim.protocol import BackboneShape, Scope
from fedsim.tasks.segmentation.readout import MaskReadout
from tests.fedsim.teaching import (
    everything,
    first_turn,
    make_cases,
    make_method,
    predict,
    scope_of,
    teach,
)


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


@pytest.mark.parametrize(("cases", "times"), [(5, 3), (700, 2), (1100, 1), (5000, 1)])
def test_a_small_site_goes_over_its_cases_again_within_an_epoch(cases, times):
    settings = RoutedMaskSettings(task="segmentation", train={"epochs": 2, "repeats": 3})
    turn = Turn("a", 1, 2, ["red"], [cases], cases, scope_of(1))
    starts, ends = zip(*RoutedMasks(settings, shape_of((2, 2))).passes(turn), strict=True)
    edges = torch.linspace(0.5, 1, times + 1).tolist()
    assert (starts, ends) == (pytest.approx(edges[:-1]), pytest.approx(edges[1:]))


def test_pooled_cases_are_repeated_as_at_their_sites(backbone):
    turn = Turn("a", 1, 1, ["red"], [1400], 1400, scope_of(2))
    for name, times in ("routed", 1), ("pooled", 2):
        assert len(make_method(backbone, name, task="segmentation").passes(turn)) == times


@pytest.mark.parametrize(("room", "computed"), [(2**30, [1] * 3), (0, [1] * 3 + [0] * 6)])
def test_repeats_teach_only_the_decoder_and_reuse_the_top(backbone, monkeypatch, room, computed):
    """Nine cases make three batches, and the round has two epochs of three passes."""
    values = {"train.epochs": 2, "train.epochs_per_round": 2, "train.repeats": 3}
    method = make_method(backbone, task="segmentation", **values)
    cases, turn = make_cases(backbone, 1, [0] * 9, "segmentation"), first_turn(1)
    top_patches, learning = backbone.top_patches, []

    def watched(*arguments):
        learning.append(torch.is_grad_enabled())
        return top_patches(*arguments)

    monkeypatch.setattr(masks, "_KEPT_BYTES", room)
    monkeypatch.setattr(backbone, "top_patches", watched)
    state = method.train(turn, backbone, cases, cases, method.send(turn, [], {}), {}).state
    assert learning == 2 * computed
    assert state["optimiser.decoder.rows.step"] == 18
    assert state["optimiser.adapter.A.step"] == state["optimiser.adapter.scores.step"] == 6


def test_a_repeated_case_meets_its_own_tokens(backbone, monkeypatch):
    """With an adapter too weak to act, kept tokens are those that would be computed again."""
    values = {"train.epochs": 1, "train.repeats": 3, "adapter.scale": 1e-12}
    method = make_method(backbone, task="segmentation", **values)
    cases, turn = make_cases(backbone, 1, [0] * 9, "segmentation"), first_turn(1)
    arguments = turn, backbone, cases, cases, method.send(turn, [], {}), {}
    kept = method.train(*arguments).figures
    monkeypatch.setattr(masks, "_KEPT_BYTES", 0)
    assert method.train(*arguments).figures == pytest.approx(kept, rel=1e-4)


@pytest.mark.parametrize(
    ("grid", "given", "cells"),
    [((16, 16), None, 4), ((8, 8), None, 8), ((2, 14, 14), None, 8), ((14, 14), 12, 12)],
)
def test_the_unet_is_coarser_on_a_fine_grid_of_an_image(grid, given, cells):
    unet = readout(grid, unet=True, channels=8, cells=given).new(["a"])
    sides = [cells * n for n in grid]
    tokens, pixels = torch.zeros(1, 8, *grid), torch.zeros(1, 3 if len(grid) == 2 else 1, *sides)
    assert list(unet_features(unet, tokens, pixels).shape[2:]) == sides


def test_dropout_takes_whole_channels_and_whole_patches_of_each_case():
    left = dropped(torch.ones(50, 40, 40), 0.2, torch.Generator().manual_seed(0))
    channels, patches = left.any(1), left.any(2)
    assert channels.float().mean() == pytest.approx(0.8, abs=0.03)
    assert patches.float().mean() == pytest.approx(0.9, abs=0.03)
    assert not torch.equal(channels[0], channels[1])
    torch.testing.assert_close(left, (patches[:, :, None] & channels[:, None]) / 0.8)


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
