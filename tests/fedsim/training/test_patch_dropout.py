from collections import Counter

import pytest
import torch

from fedsim.errors import InputError
from fedsim.methods.resolving import resolve_settings
from tests.fedsim.teaching import everything, make_cases, make_method, teach


def test_each_image_keeps_its_class_token_and_a_draw_of_its_own_patches(backbone):
    frozen = everything(make_cases(backbone, 0, [0, 1, 0]))
    total = frozen.tokens.shape[2]
    places = torch.arange(total).float()[:, None].expand_as(frozen.tokens)
    thin = backbone.thinned(frozen._replace(tokens=places), 0.5, torch.Generator().manual_seed(0))
    kept = thin.tokens[:, 0, :, 0].tolist()
    assert [row[0] for row in kept] == [0, 0, 0]
    assert [len(set(row)) for row in kept] == [1 + (total - 1) // 2] * 3
    assert len({frozenset(row) for row in kept}) == 3
    assert backbone.thinned(frozen, 1e-6, torch.Generator()).tokens.shape[2] == 2


def test_with_all_patches_no_random_number_is_drawn(backbone):
    """So a stored run from before patch dropout shuffles as it did."""
    frozen, generator = everything(make_cases(backbone, 0, [0, 1])), torch.Generator()
    before = generator.get_state()
    assert backbone.thinned(frozen, 1.0, generator) is frozen
    assert torch.equal(generator.get_state(), before)


@pytest.mark.parametrize("name", ["routed", "pooled", "finetune", "fedavg", "ranpac"])
def test_only_training_and_its_starting_point_drop_patches(backbone, monkeypatch, name):
    seen, top = Counter(), backbone.top

    def watched(tokens, deltas):
        seen[torch.is_grad_enabled(), tokens.shape[2] - 1] += len(tokens)
        return top(tokens, deltas)

    monkeypatch.setattr(backbone, "top", watched)
    teach(backbone, make_method(backbone, name, **{"train.patch_share": 0.25}))
    patches = backbone.shape.tokens - 1
    # The second site's classifier starts from its nine cases under the adapter that it inherits.
    assert seen.pop((False, patches // 4), 0) == (9 if name == "routed" else 0)
    assert seen.keys() - {(False, patches)} == {(True, patches // 4)}


@pytest.mark.parametrize(
    "values", [{"task": "segmentation"}, {"attention_bias.enabled": True}, {"method": "dcrm-vit"}]
)
def test_what_needs_every_patch_gets_them_and_refuses_fewer(values):
    assert resolve_settings(values).train.patch_share == 1
    with pytest.raises(InputError, match=r"needs all patches\. Leave train\.patch_share out"):
        resolve_settings(values | {"train.patch_share": 0.5})
