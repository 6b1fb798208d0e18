"""The two ways to `Settings`: resolve what a user gave, or read the record of a run or a model.

A command does one of them, once, and hands the result down.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from fedsim.errors import InputError, suggest
from fedsim.methods.idle import PATCH_SHARE, idle_settings, needs_all_patches, refuse_idle
from fedsim.methods.registry import method_type, private_type
from fedsim.settings.files import explain, flatten
from fedsim.settings.sections import ADDED_SETTINGS, PERIOD, PRESETS, WITH_NOISE, Settings
from fedsim.tasks import TASKS

_TOP_BLOCKS = "backbone.top_blocks"


def resolve_settings(values: Mapping[str, Any], preset: str = "default") -> Settings:
    """What a user gave, over the defaults. Each of `values` must act."""
    form = _Form(values)
    defaults = form.defaults(preset)
    if form.is_complete:
        return read_settings(values)
    settings = form.checked(defaults)
    idle = idle_settings(form.method, settings, form.keys)
    refuse_idle(idle, dict(sorted(form.values.items())))
    if _TOP_BLOCKS in idle and _TOP_BLOCKS not in form.values:
        # A preset's could be more than the backbone has, and nobody may give a lower one.
        return changed(settings, {_TOP_BLOCKS: None})
    return settings


def read_settings(record: Mapping[str, Any]) -> Settings:
    """Settings that were resolved before, then stored or sent. No default of today touches them."""
    return _Form(record).checked(ADDED_SETTINGS)


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """With other values under these dotted names."""
    return read_settings(flatten(settings.model_dump()) | dict(changes))


def preset_values(preset: str) -> dict[str, Any]:
    if preset not in PRESETS:
        raise InputError(f"Unknown preset '{preset}'. {suggest(preset, PRESETS)}")
    return PRESETS[preset]


def given_keys(values: Mapping[str, Any]) -> set[str]:
    """The dotted names that somebody chose to give: none, if they gave a run's whole record."""
    given = flatten(values)
    # Without these two it is not whole, and the method need not be loaded to tell.
    return set() if given.keys() >= {"method", "task"} and _Form(given).is_complete else set(given)


def acting(values: Mapping[str, Any], preset: str = "default") -> set[str]:
    """The dotted names of all settings that act beside `values`, which may hold any others too."""
    form = _Form(values)
    settings = form.filled(form.defaults(preset) | form.values | form.only_schedule)
    return form.keys - idle_settings(form.method, settings, form.keys).keys()


def overruled(
    stored: Mapping[str, Any], given: Mapping[str, Any], preset: str = "default"
) -> dict[str, Any]:
    """`given` over a federation's `stored` settings, without those of them that it puts out of use.

    So another method can be tried on a federation whose file has settings for training.
    """
    stored, given, before = flatten(stored), flatten(given), set[str]()
    if stored and given:
        with suppress(InputError):  # They may make sense only together.
            before = acting(stored, preset)
    lost = before and before - acting(stored | given, preset)
    return {key: value for key, value in stored.items() if key not in lost} | given


class _Form:
    """Values by dotted name, beside the `keys` of the method that they name."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values, plain = flatten(values), Settings()
        self._name = name = self.values.get("method", plain.method)
        if not isinstance(name, str):
            raise InputError(f"Bad setting: method is {name!r}, but it should be one name.")
        task = str(self.values.get("task", plain.task))
        self.method, self._task = method_type(name, task), TASKS[task]
        self.keys = set(flatten(self.method.settings_type().model_dump()))
        self.only_schedule = {} if self.method.sequential else {"schedule": "joint"}
        self.is_complete = self.keys - self.values.keys() <= ADDED_SETTINGS.keys()
        """Whether it names every setting of its day, as a user does who repeats a run."""

    def defaults(self, preset: str) -> dict[str, Any]:
        """Every layer, each over those before it. Under them all lie the fields' own defaults."""
        is_tuned = not self._task.has_masks and preset != "paper"
        tuned = dict(self.method.tuned_settings) if is_tuned else {}
        if self.values.get("attention_bias.enabled"):
            tuned.pop(PATCH_SHARE, None)
        asked = {key: self.values[key] for key in self.values.keys() & {"privacy.epsilon"}}
        if self.filled(asked).privacy.epsilon is not None:
            tuned |= WITH_NOISE
        shared = dict(self._task.defaults) | preset_values(preset)
        return tuned | shared | self.method.recipe | self.only_schedule

    def filled(self, values: Mapping[str, Any]) -> Settings:
        """Keys that the method lacks are passed over."""
        nested: dict[str, Any] = {}
        for key in filter(self.keys.__contains__, values):
            *sections, name = [key] if key == PERIOD else key.split(".")
            table = nested
            for part in sections:
                table = table.setdefault(part, {})
            table[name] = values[key]
        try:
            return self.method.settings_type.model_validate(nested)
        except ValidationError as error:
            raise InputError(f"Bad setting: {explain(error)}.") from error

    def checked(self, missing: Mapping[str, Any]) -> Settings:
        """With `missing` for the values that it lacks. Refuses what the method cannot run with."""
        name, method = self._name, self.method
        for key in (key for key in self.values if key not in self.keys):
            siblings = [each for each in self.keys if each.startswith(key.split(".")[0] + ".")]
            advice = suggest(key, siblings or self.keys)
            raise InputError(f"The method '{name}' has no setting '{key}'. {advice}")
        settings = self.filled({**missing, **self.values})
        if (reason := needs_all_patches(method, settings)) and settings.train.patch_share < 1:
            raise InputError(f"{reason} needs all patches. Leave {PATCH_SHARE} out, or give 1.")
        if settings.schedule == "joint" and not method.joint:
            raise InputError(
                f"In the method '{name}' sites take turns, so it has no joint schedule. "
                "Choose another schedule, or a method such as dcrm-vit or fedavg."
            )
        if settings.schedule != "joint" and not method.sequential:
            raise InputError(
                f"In the method '{name}' all sites train at once. Give --schedule joint."
            )
        if settings.period and settings.schedule != "chronological":
            raise InputError(
                f"{PERIOD} puts the turns in the order of the calendar, so it needs the schedule "
                "chronological, and a method in which sites take turns."
            )
        if settings.privacy.epsilon is not None:
            _check_private(settings)
        return settings


def _check_private(settings: Settings) -> None:
    """Refuse what would let something leave that no noise covers."""
    private_type(settings.method, settings.task)
    obstacles = {
        "zero_shot.model": (settings.zero_shot.model, "its statistics have no private form"),
        PERIOD: (settings.period, "no noise covers the dates of the turns"),
        "split.by": (settings.split.by == "image", "a patient could be in every split"),
        "split.version": (settings.split.version < 3, "one patient could move another's split"),
    }
    for key, (holds, reason) in obstacles.items():
        if holds:
            raise InputError(f"With privacy.epsilon, leave out {key}: {reason}.")
