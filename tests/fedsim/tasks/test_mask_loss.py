import pytest
import torch
from monai.losses import DiceLoss

from fedsim.tasks.segmentation.loss import dice_losses, mask_loss

SIDE = 64


def square(side):
    mask = torch.zeros(SIDE, SIDE, dtype=torch.long)
    mask[:side, :side] = 1
    return mask


def logits_of(masks):
    lesion = 6.0 * torch.stack(masks) - 3
    return torch.stack([torch.zeros_like(lesion), lesion], dim=1).requires_grad_()


def test_dice_pushes_against_what_is_drawn_on_an_empty_mask():
    """Both cases are answered with the same 100 pixels, and the second has no lesion."""
    truth = torch.stack([square(10), square(0)]).flatten(1)[:, None].bool()
    answer = torch.stack([square(10)] * 2).flatten(1)[:, None].double().requires_grad_()
    sum(dice_losses(answer, truth)).backward()
    assert answer.grad[1].unique().tolist() == pytest.approx([201 / 301**2])


def test_dice_is_monais_within_the_cases_that_have_a_structure_and_over_the_batch():
    truth = torch.stack([square(30), square(12), square(0)]).flatten(1)[:, None].bool()
    answer = torch.rand(truth.shape, generator=torch.Generator().manual_seed(0))
    within, across = dice_losses(answer, truth)
    torch.testing.assert_close(within, DiceLoss()(answer[:2], truth[:2]))
    torch.testing.assert_close(
        across, DiceLoss(batch=True, smooth_nr=1, smooth_dr=1)(answer, truth)
    )


@pytest.mark.parametrize("other", [0, 20], ids=["all healthy", "beside a lesion"])
def test_a_small_false_outline_is_pushed_down_far_harder_than_by_cross_entropy(other):
    masks, logits = torch.stack([square(other), square(0)]), logits_of([square(other), square(3)])
    (ours,) = torch.autograd.grad(mask_loss(logits, masks), logits)
    (plain,) = torch.autograd.grad(torch.nn.functional.cross_entropy(logits, masks), logits)
    assert ours[1, 1, :3, :3].sum() > 20 * plain[1, 1, :3, :3].sum() > 0


def test_a_right_answer_costs_nothing_on_healthy_cases_or_others():
    for masks in ([square(0)] * 2, [square(0), square(9)], [square(SIDE)] * 2):
        assert mask_loss(10 * logits_of(masks), torch.stack(masks)) < 1e-4


def test_a_structure_that_another_has_displaced_is_still_called_back():
    masks = 2 * square(4)[None]
    logits = torch.stack([0 * masks, 20 * masks - 20, 0 * masks - 20], dim=1).float()
    (gradient,) = torch.autograd.grad(mask_loss(logits.requires_grad_(), masks), logits)
    assert gradient[0, 2, :4, :4].sum() == pytest.approx(-1, abs=0.1)
