import re

import pytest

from fedsim.errors import InputError
from fedsim.methods.registry import METHODS, build_method, method_type
from fedsim.methods.resolving import overruled, read_settings, resolve_settings
from fedsim.settings.files import flatten, parse_assignment, read_toml
from fedsim.settings.sections import ADDED_SETTINGS, PRESETS
from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("text", "value"),
    [("k=2", 2), ("k = 1e-3", 0.001), ("k=False", False), ("k=a/b=c", "a/b=c"), ('k="2"', "2")],
)
def test_assignments(text, value):
    assert parse_assignment(text) == ("k", value)


def test_the_paper_preset_has_the_papers_settings_and_yields_to_the_user():
    settings = resolve_settings({"train": {"epochs": 2}}, "paper")
    assert settings.backbone.name == "google/vit-base-patch16-224"
    assert (settings.adapter.max_rank, settings.train.batch_size, settings.train.epochs) == (
        128,
        64,
        2,
    )
    assert PRESETS["paper"].keys() <= flatten(settings.model_dump()).keys()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"train.epoch": 2}, "Did you mean 'train.epochs'"),
        ({"train": 2}, "train.batch_size"),
        ({"train.epochs": 0}, "train.epochs is 0, but it should be greater"),
        ({"train.epochs": True}, "train.epochs is True"),
        ({"train.learning_rate": float("nan")}, "finite"),
        ({"adapter.min_rank": 99}, "must not exceed adapter.max_rank"),
        ({"head.blocks": "1,2"}, r"as in \[4, 8\]"),
        ({"head.blocks": [0]}, "counted from 1"),
        ({"split.test": 0.95}, "less than 1"),
        ({"method": "dk-ddil", "head.enabled": False}, "'dk-ddil' has no setting 'head.enabled'"),
    ],
)
def test_bad_settings_are_named(values, message):
    with pytest.raises(InputError, match=message):
        resolve_settings(values)


def test_the_manual_lists_exactly_the_settings_there_are():
    page = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"^\| `([a-z0-9_.]+)` \|", page, re.MULTILINE))
    schemas = [method_type(m, task).settings_type for m, tasks in METHODS.items() for task in tasks]
    real = {key for schema in schemas for key in flatten(schema().model_dump())}
    assert listed == real


@pytest.mark.parametrize("task", ["classification", "segmentation"])
def test_a_stored_record_that_lacks_added_settings_keeps_its_meaning(task):
    now = flatten(resolve_settings({"task": task}).model_dump(mode="json"))
    then = now | {key: value for key, value in ADDED_SETTINGS.items() if key in now}
    assert then != now
    record = {key: value for key, value in now.items() if key not in ADDED_SETTINGS}
    assert flatten(resolve_settings(record).model_dump(mode="json")) == then
    assert flatten(resolve_settings(now).model_dump(mode="json")) == now


def test_a_record_is_read_without_todays_defaults_and_may_hold_idle_settings():
    record = {"method": "routed", "target_sensitivity": 0.5}
    with pytest.raises(InputError, match="would do nothing"):
        resolve_settings(record)
    settings = read_settings(record)
    assert (settings.train.learning_rate, settings.split.version) == (0.002, 1)
    for damage, message in (({"train.epoch": 1}, "no setting"), ({"schedule": "joint"}, "turns")):
        with pytest.raises(InputError, match=message):
            read_settings(record | damage)


def test_a_methods_tuned_defaults_yield_to_the_task_the_preset_and_the_user():
    def rate(values, preset="default"):
        return resolve_settings(values, preset).train.learning_rate

    assert (rate({}), rate({"method": "dk-ddil"})) == (0.004, 0.002)
    assert (rate({"task": "segmentation"}), rate({}, "paper")) == (0.002, 0.03)
    assert rate({"train.learning_rate": 0.1}) == 0.1
    assert resolve_settings({"method": "pooled"}).train == resolve_settings({}).train


def test_the_quick_preset_only_makes_the_images_smaller():
    usual, quick = (
        flatten(resolve_settings({}, name).model_dump()) for name in ("default", "quick")
    )
    assert quick == usual | {"image.size": 112} != usual


@pytest.mark.parametrize("given", [0, True, "most", 1.5])
def test_top_blocks_is_a_count_or_all(given):
    with pytest.raises(InputError, match="1 or more, or all"):
        resolve_settings({"backbone.top_blocks": given})


@pytest.mark.parametrize("given", [9, [9], [9, 9]])
def test_head_blocks_may_be_one_number(given):
    assert resolve_settings({"head.blocks": given}).head.blocks == (9,)


def test_a_stored_record_keeps_its_calibration_grid(backbone):
    record = flatten(resolve_settings({}).model_dump())
    old = {key: value for key, value in record.items() if key not in ADDED_SETTINGS}
    grid = build_method(read_settings(old), backbone.shape).candidates()
    assert {row["shrinkage"] for row in grid} == {0.03, 0.1, 0.3, 0.6}
    assert {row["head_temperature"] for row in grid} == {1, 2, 4, 8}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (r'path = "C:\Users\me"', "line 2: a backslash"),
        (r'path = "D:\new\table"', "line 2: a backslash"),
        (r'paths = ["fine", "data\north"]', "line 2: a backslash"),
        (r'path = "D:\"', "is not valid TOML"),
        ("name = \u201cnorth\u201d", "straight quotation marks"),
        ("name = north", "Mend: name = north"),
    ],
)
def test_toml_as_people_mistype_it_is_refused_with_the_line(tmp_path, line, message):
    (tmp_path / "a.toml").write_text(f"seed = 1\n{line}\n", encoding="utf-8")
    with pytest.raises(InputError, match=message):
        read_toml(tmp_path / "a.toml")


def test_backslashes_that_are_meant_are_read(tmp_path):
    lines = [r"""a = 'C:\new "x\t"' # "D:\old" """, r'b = "C:\\new\u00e9\""']
    (tmp_path / "a.toml").write_text("\r\n".join(lines), encoding="utf-16", newline="")
    assert read_toml(tmp_path / "a.toml") == {"a": r'C:\new "x\t"', "b": 'C:\\new\u00e9"'}


def test_the_command_line_overrules_a_files_setting_that_it_puts_out_of_use():
    stored = {"train": {"epochs": 2, "batch_size": 4}, "zero_shot": {"ridge": 1.0}}
    merged = overruled(stored, {"method": "simplecil", "train.clip_norm": 2.0})
    assert merged.keys() == {"method", "train.batch_size", "train.clip_norm", "zero_shot.ridge"}
    halves = {"split.fold": 2}, {"split.folds": 3}
    assert overruled(*halves) == halves[0] | halves[1]
