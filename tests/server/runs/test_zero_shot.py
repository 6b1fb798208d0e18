"""The map into CLIP's space."""

import json
import shutil

import pytest
import torch
from torch.testing import assert_close

from fedsim.backbone.clip import Clip
from fedsim.errors import InputError
from fedsim.settings.sections import ZeroShotSettings
from fedsim.statistics.alignment import solve_alignment
from fedsim.statistics.moments import measure, pool


def test_the_sites_sums_give_the_minimum_of_the_papers_objective():
    torch.manual_seed(0)
    x = torch.randn(40, 5) + 2
    y = x @ torch.randn(5, 3) + torch.randn(40, 3)
    sites = torch.cat([x, y], dim=1).split([15, 25])
    sums = pool(measure(site, torch.zeros(len(site), dtype=torch.long), 1) for site in sites)
    weight, bias = torch.zeros(3, 5, requires_grad=True), torch.zeros(3, requires_grad=True)
    descent = torch.optim.SGD([weight, bias], lr=5e-4, momentum=0.95)
    for _ in range(1500):
        descent.zero_grad()
        ((x @ weight.T + bias - y).square().sum() + 7 * weight.square().sum()).backward()
        descent.step()
    expected = {"weight": weight.detach(), "bias": bias.detach()}
    assert_close(solve_alignment(sums, 5, ridge=7), expected, atol=1e-3, rtol=0)


def test_the_report_gives_the_maps_cosine_on_test_cases(simulate, federation, tiny_clip):
    def cosine(ridge):
        settings = {"zero_shot.model": str(tiny_clip), "zero_shot.ridge": ridge}
        return simulate(federation, settings, method="simplecil")["summary"]["clip_cosine"]

    # Under a huge penalty the map gives every image the mean embedding.
    assert 0 < 1 - cosine(1.0) < (1 - cosine(1e9)) / 2


def test_a_clip_without_weights_is_refused(simulate, federation):
    with pytest.raises(InputError, match=r"'no-such-clip' cannot be loaded.*zero_shot.weights"):
        simulate(federation, {"zero_shot.model": "no-such-clip"})


def test_weights_that_would_not_be_read_are_refused(simulate, federation, tiny_clip):
    with pytest.raises(InputError, match=r"zero_shot.weights needs zero_shot.model"):
        simulate(federation, {"zero_shot.weights": "mine.pt"})
    with pytest.raises(InputError, match="brings its own weights"):
        Clip(ZeroShotSettings(model=str(tiny_clip), weights="mine.pt"), torch.device("cpu"))


def test_prompts_that_clip_cannot_read_are_refused(tiny_clip, tmp_path):
    folder = shutil.copytree(tiny_clip, tmp_path / "clip")
    clip = Clip(ZeroShotSettings(model=str(folder)), torch.device("cpu"))
    with pytest.raises(InputError, match=r"same to CLIP.* first 16 tokens"):
        clip.embed_texts(["very " * 20 + "red", "very " * 20 + "blue"])
    (folder / "open_clip_config.json").write_text(json.dumps({}))
    with pytest.raises(InputError, match=r"tokenizer .* cannot be loaded"):
        clip.embed_texts(["red", "blue"])
