"""Find the settings that a run would accept and then ignore, and refuse those that were given."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from inspect import getfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.errors import InputError
from fedsim.methods.own import names_in, own_method
from fedsim.methods.registry import method_name
from fedsim.settings.sections import Idle, Settings, TrainSettings
from fedsim.tasks import TASKS

if TYPE_CHECKING:
    from fedsim.methods.base import Method

PATCH_SHARE = "train.patch_share"
# Each of these only says that the thing is not done, which is as true where it cannot be.
_NEUTRAL = {
    PATCH_SHARE: 1,
    "rotation": 0,
    "by_case": False,
    "region.by": "none",
    "split.fold": 1,
    "evaluation.every": 1,
    "image.use_file_window": False,
}


def idle_settings(method: "type[Method[Any]]", settings: Settings, known: Iterable[str]) -> Idle:
    """Those of the `known` dotted names that would change nothing, whatever the data."""
    task, own = TASKS[settings.task], own_method(settings.method)
    idle = _unnamed(method, own.file or Path(getfile(method))) if own else dict(task.idle_in_loss)
    if cause := needs_all_patches(method, settings):
        idle[PATCH_SHARE] = f"{cause} needs all patches"
    idle |= settings.idle_keys() | task.idle_settings | method.idle_settings(settings)
    return {key: why for key in known for name, why in idle.items() if fnmatchcase(key, name)}


def refuse_idle(idle: Idle, given: Mapping[str, Any]) -> None:
    by_reason = defaultdict(list)
    for key, value in given.items():
        if key in idle and value not in (None, [], (), _NEUTRAL.get(key)):
            by_reason[idle[key]].append(key)
    if by_reason:
        found = [f"{', '.join(keys)} would do nothing: {why}" for why, keys in by_reason.items()]
        them = "them" if sum(map(len, by_reason.values())) > 1 else "it"
        raise InputError(
            f"{'; '.join(found)}. Leave {them} out of --set, --config and federation.toml."
        )


def needs_all_patches(method: "type[Method[Any]]", settings: Settings) -> str | None:
    """What stands in the way of patch dropout, if anything does."""
    if TASKS[settings.task].has_masks:
        return settings.task.capitalize()
    if PATCH_SHARE not in method.tuned_settings:
        return f"The method '{method_name(settings.method)}'"
    bias = getattr(getattr(settings, "attention_bias", None), "enabled", False)
    return "An attention bias" if bias else None


def _unnamed(method: "type[Method[Any]]", file: Path) -> Idle:
    """The `train` keys that a user's own method cannot be reading."""
    from fedsim.methods.base import Method

    if (names := names_in(file)) is None:
        return {}
    if method.rounds is Method.rounds or names & {"rounds", "epochs_of"}:
        names |= {"epochs", "epochs_per_round"}
    unread = TrainSettings.model_fields.keys() - names
    return {f"train.{name}": f"{file.name} never reads it" for name in unread}
