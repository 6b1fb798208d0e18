"""A setting either changes what a method answers, or is refused."""

import re
from fnmatch import fnmatchcase
from functools import cache

import pytest
import torch

from fedsim.backbone.loading import load_backbone
from fedsim.errors import InputError
from fedsim.methods.registry import METHODS, build_method
from fedsim.methods.resolving import acting, given_keys, resolve_settings
from fedsim.settings.files import flatten
from fedsim.training import routing
from tests.fedsim.teaching import everything, make_cases, predict, teach
from tests.helpers import ROOT, SIDE

# The server and the sites act on these, whatever the method. All others are tried below.
OUTSIDE_METHODS = (
    *("method", "task", "schedule", "rotation", "seed", "min_class_size", "skip_bad_files"),
    *("positive", "negative", "target_sensitivity", "subgroups", "save_case_scores", "grades"),
    *("backbone.name", "backbone.precision", "backbone.version", "router.by"),
    *("schedule.period", "by_case", "region.*"),
    *("image.*", "volume.*", "split.*", "evaluation.*", "absence.*", "zero_shot.*", "privacy.*"),
)
QUICK = {
    "image.size": SIDE,
    "backbone.top_blocks": 2,
    "train.epochs": 2,
    "train.batch_size": 5,
    "train.clip_norm": 0.1,
    "train.learning_rate": 0.02,
    "train.patch_share": 1.0,
    "adapter.min_rank": 2,
    "adapter.max_rank": 4,
    "meta.rounds_per_epoch": 1,
}
OTHER = {
    "backbone.top_blocks": 1,
    "fusion.schedule": "exponential",
    "fusion.factor": "output",
    "router.block": 3,
    "head.blocks": [1],
    "head.version": 1,
    "decoder.channels": 8,
    "decoder.cells": 4,
    "train.patch_share": 0.75,
    "l2p.chosen": 3,
    "dgr.stored": 2,
    "tip.shots": 2,
    "tip.prompt": "an image of {}",
}
RUNS = [{"method": method, "task": task} for method, tasks in METHODS.items() for task in tasks]
SWITCHED = [
    {"fusion.enabled": False, "head.enabled": False, "router.kind": "uniform"},
    {"synthesiser.enabled": True, "attention_bias.enabled": True, "router.kind": "learned"},
    {"method": "dk-ddil", "fusion.alpha_init": 0.5},
    {"method": "dk-ddil", "train.epochs": 2, "train.epochs_per_round": 2},
    {"method": "dcrm-vit", "schedule": "joint"},
    {"method": "dcrm-vit", "schedule": "joint", "meta.enabled": False},
    {"method": "dcrm-vit", "schedule": "joint", "router.kind": "discriminant"},
    {"method": "dcrm-vit", "meta.enabled": False, "synthesiser.enabled": False},
    {"method": "dcrm-vit", "modulation.enabled": False},
    {"method": "dcrm-vit", "modulation.enabled": False, "attention_bias.enabled": False},
]


load = cache(load_backbone)


def label(values):
    return "-".join(map(str, values.values()))


def another(key, value):
    if key == "router.kind":
        return "discriminant" if value == "uniform" else "uniform"
    if key in OTHER:
        return OTHER[key]
    if value is None:
        return 3
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return 1 if key == "train.epochs_per_round" and value > 1 else 2 * value
    return 3 * value if 0 < value < 0.3 else value / 2 or 1.0


@pytest.fixture
def trial(tiny_weights, monkeypatch):
    """For some settings: the keys that concern the method, and its answers with others changed."""
    monkeypatch.setattr(routing, "_STEPS", 5)

    def prepare(values):
        quick = {key: QUICK[key] for key in QUICK.keys() & acting(values)}
        settings = resolve_settings(quick | {"backbone.name": str(tiny_weights)} | values)
        record = flatten(settings.model_dump()) | {"backbone.top_blocks": 2}

        def answers(changed):
            own = resolve_settings(record | {key: another(key, record[key]) for key in changed})
            backbone = load(own.backbone, SIDE, own.volume)
            method = build_method(own, backbone.shape)
            frozen = everything(make_cases(backbone, 5, [0, 1, -3]))  # The last is like both sites.
            parts = teach(backbone, method, held_out=()).parts  # So the last epoch is kept.
            unsure = {"head_temperature": 1e3, "frozen_weight": 1e-3, "adapted_weight": 1e-3}
            grid = [method.candidates()[0] | unsure]  # Or it would saturate.
            answer = predict(backbone, method, parts, grid, frozen)[:3]
            # A rank's score counts only once it crosses its threshold, which takes longer.
            answer += (parts[-1].tensors.get("adapter.scores"),)
            return torch.cat([part.flatten() for part in answer if part is not None])

        keys = {key for key in record if not any(fnmatchcase(key, o) for o in OUTSIDE_METHODS)}
        return keys & acting(record), keys - acting(record), answers

    return prepare


@pytest.mark.slow
@pytest.mark.parametrize("values", RUNS + SWITCHED, ids=label)
def test_a_setting_that_is_refused_would_have_changed_nothing(trial, values):
    _, idle, answers = trial(values)
    record = flatten(resolve_settings(values).model_dump())
    for key in idle:
        with pytest.raises(InputError, match=re.escape(key)):
            resolve_settings(values | {key: another(key, record[key])})
    if changed := idle - {"train.patch_share"}:  # No record can hold another value of that.
        torch.testing.assert_close(answers(changed), answers([]), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "values",
    [RUNS[0], *(pytest.param(each, marks=pytest.mark.slow) for each in RUNS[1:] + SWITCHED)],
    ids=label,
)
def test_every_other_setting_changes_the_answers(trial, values):
    keys, _, answers = trial(values)
    if values.get("method") == "simplecil":  # There it only bounds the memory.
        keys.remove("train.batch_size")
    before = answers([])
    assert [key for key in sorted(keys) if torch.equal(answers([key]), before)] == []


@pytest.mark.parametrize(
    ("key", "value", "acts_with", "idle_with"),
    [
        ("target_sensitivity", 0.8, {"positive": "a"}, {}),
        ("negative", "b", {"positive": "a"}, {}),
        ("positive", "a", {}, {"task": "segmentation"}),
        ("zero_shot.ridge", 1.0, {"zero_shot.model": "ViT-B-32"}, {}),
        ("privacy.delta", 1e-6, {"privacy.epsilon": 8}, {}),
        ("privacy.classes", "a", {"privacy.exact_counts": False}, {}),
        ("privacy.subgroup_values", "a", {"privacy.epsilon": 8}, {}),
        ("rotation", 1, {}, {"method": "fedavg"}),
        (
            "evaluation.every",
            2,
            {"method": "dcrm-vit"},
            {"method": "dcrm-vit", "schedule": "joint"},
        ),
        ("split.test", 0.3, {}, {"split.folds": 5}),
        ("image.window", [0, 100], {"image.modality": "CT"}, {"image.modality": "MR"}),
        ("image.use_file_window", True, {}, {"image.window": [0, 100]}),
        ("router.by", "group", {}, {"method": "local"}),
    ],
)
def test_a_setting_that_depends_on_another_is_refused_without_it(key, value, acts_with, idle_with):
    resolve_settings(acts_with | {key: value})
    with pytest.raises(InputError, match=f"^{key} would do nothing: .*Leave it out"):
        resolve_settings(idle_with | {key: value})


@pytest.mark.parametrize("values", RUNS, ids=label)
def test_presets_and_stored_records_are_not_what_a_user_gave(values):
    settings = resolve_settings(values, "paper")
    assert resolve_settings(settings.model_dump(mode="json")) == settings
    assert (given_keys(values), given_keys(settings.model_dump())) == (set(values), set())


@pytest.mark.parametrize(
    ("old", "new", "accepted"),
    [
        ("", "", {"batch_size"}),
        ("    rounds = 1\n", "", {"batch_size", "epochs", "epochs_per_round"}),
        ("0, 0", "0, 0 * self.settings.train.clip_norm", {"batch_size", "clip_norm"}),
        ("import torch\n", "import torch, fedsim.training.optimiser\n", None),
    ],
)
def test_an_own_method_accepts_the_train_keys_that_it_may_read(tmp_path, old, new, accepted):
    page = (ROOT / "docs" / "own-method.md").read_text(encoding="utf-8")
    source = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    (tmp_path / "ridge.py").write_text(source.replace(old, new), encoding="utf-8")
    settings = resolve_settings({"method": "ridge.py:Ridge", "penalty": 1.0})
    train = {key[6:] for key in acting({"method": "ridge.py:Ridge"}) if key.startswith("train.")}
    assert train == (accepted or settings.train.model_dump().keys() - {"patch_share"})
