"""Turn presets, TOML files and KEY=VALUE flags into validated settings."""

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from fedsim.errors import InputError, suggest
from fedsim.methods.idle import PATCH_SHARE, idle_settings, needs_all_patches, refuse_idle
from fedsim.methods.registry import method_type
from fedsim.settings.files import explain, flatten
from fedsim.settings.sections import ADDED_SETTINGS, PRESETS, TASK_DEFAULTS, Settings

if TYPE_CHECKING:
    from fedsim.methods.base import Method

_TOP_BLOCKS = "backbone.top_blocks"


def preset_values(preset: str) -> dict[str, Any]:
    if preset not in PRESETS:
        raise InputError(f"Unknown preset '{preset}'. {suggest(preset, PRESETS)}")
    return PRESETS[preset]


def resolve_settings(values: Mapping[str, Any], preset: str = "default") -> Settings:
    """The chosen method's settings: its defaults, then the preset, then `values`.

    Each of `values` must act. A stored record is exempt, as it names every setting of its day.
    It keeps its meaning when settings are added.
    """
    given = flatten(values)
    chosen, known = _method_of(given)
    method = given.get("method", Settings().method)
    for key in given:
        if key not in known:
            siblings = [name for name in known if name.startswith(key.split(".")[0] + ".")]
            raise InputError(
                f"The method '{method}' has no setting '{key}'. {suggest(key, siblings or known)}"
            )
    settings = _layered(given, preset)
    if (reason := needs_all_patches(chosen, settings)) and settings.train.patch_share < 1:
        raise InputError(f"{reason} needs all patches. Leave {PATCH_SHARE} out, or give 1.")
    if settings.schedule == "joint" and not chosen.joint:
        raise InputError(
            f"In the method '{method}' sites take turns, so it has no joint schedule. "
            "Choose another schedule, or a method such as dcrm-vit or fedavg."
        )
    if settings.schedule != "joint" and not chosen.sequential:
        raise InputError(
            f"In the method '{method}' all sites train at once. Give --schedule joint."
        )
    idle = idle_settings(chosen, settings, known)
    refuse_idle(idle, {key: given[key] for key in sorted(given_keys(given))})
    if _TOP_BLOCKS in idle and _TOP_BLOCKS not in given:
        # A preset's could be more than the backbone has, and nobody may give a lower one.
        backbone = settings.backbone.model_copy(update={"top_blocks": None})
        return settings.model_copy(update={"backbone": backbone})
    return settings


def given_keys(values: Mapping[str, Any]) -> set[str]:
    """The dotted names that somebody chose to give: none, if `values` is a stored record."""
    given = flatten(values)
    whole = given.keys() >= {"method", "task"} and _is_record(given, _method_of(given)[1])
    return set() if whole else set(given)


def acting(values: Mapping[str, Any], preset: str = "default") -> set[str]:
    """The dotted names of all settings that act beside `values`, which may hold any others too."""
    given = flatten(values)
    chosen, known = _method_of(given)
    settings = _layered(given if chosen.sequential else given | {"schedule": "joint"}, preset)
    return known - idle_settings(chosen, settings, known).keys()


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


def _method_of(given: Mapping[str, Any]) -> "tuple[type[Method[Any]], set[str]]":
    """With the dotted names of its settings."""
    method = given.get("method", Settings().method)
    if not isinstance(method, str):
        raise InputError(f"Bad setting: method is {method!r}, but it should be one name.")
    task = str(given.get("task", Settings().task))
    if task not in TASK_DEFAULTS:
        raise InputError(f"Unknown task '{task}'. {suggest(task, TASK_DEFAULTS)}")
    chosen = method_type(method, task)
    return chosen, set(flatten(chosen.settings_type().model_dump()))


def _is_record(given: Mapping[str, Any], known: set[str]) -> bool:
    return known - given.keys() <= ADDED_SETTINGS.keys()


def _layered(given: Mapping[str, Any], preset: str) -> Settings:
    """Keys that the method lacks are passed over."""
    chosen, known = _method_of(given)
    task = given.get("task", Settings().task)
    tuned = dict(chosen.tuned_settings) if (task, preset) == ("classification", "default") else {}
    if given.get("attention_bias.enabled"):
        tuned.pop(PATCH_SHARE, None)
    values = tuned | TASK_DEFAULTS[task] | preset_values(preset)
    values |= {} if chosen.sequential else {"schedule": "joint"}
    values |= ADDED_SETTINGS if _is_record(given, known) else {}
    nested: dict[str, Any] = {}
    for key, value in {**values, **given}.items():
        if key in known:
            *sections, name = key.split(".")
            table = nested
            for part in sections:
                table = table.setdefault(part, {})
            table[name] = value
    try:
        return chosen.settings_type.model_validate(nested)
    except ValidationError as error:
        raise InputError(f"Bad setting: {explain(error)}.") from error
