"""Hold the sites' software against each other's, and against what they had before."""

from collections import Counter
from collections.abc import Mapping

from fedsim.errors import InputError, first_few
from fedsim.methods.registry import method_type
from fedsim.protocol import Description
from fedsim.settings.sections import Settings

Descriptions = Mapping[str, Description]

_SOFTWARE = {
    "version": "version of fedsim",
    "weights": "set of backbone weights",
    "preprocessing": "preprocessing",
    "shape": "backbone",
    "clip": "CLIP model",
    "method": "method file",
}


def check_deployable(settings: Settings) -> None:
    if method_type(settings.method, settings.task).pools:
        raise InputError(
            f"The method '{settings.method}' brings all images together, which only a simulation "
            "may do. Use 'fedsim run' without --superlink, or choose another method."
        )


def check_software(sites: Descriptions) -> None:
    """Refuse sites whose tensors would not mean the same."""
    for field, words in _SOFTWARE.items():
        values = {name: getattr(site.software, field) for name, site in sites.items()}
        usual = Counter(values.values()).most_common(1)[0][0]
        if odd := [name for name, value in values.items() if value != usual]:
            raise InputError(
                f"There is another {words} at {first_few(odd)} than at the other sites. "
                "Install the same everywhere."
            )


def check_unchanged(before: Descriptions, now: Descriptions) -> None:
    """Refuse to resume with other weights or preprocessing. Sites check their data themselves."""
    for name in sorted(before.keys() & now.keys()):
        old, new = before[name], now[name]
        changes = [
            _SOFTWARE[field]
            for field in ("weights", "preprocessing", "shape", "clip", "method")
            if getattr(old.software, field) != getattr(new.software, field)
        ]
        if changes or (old.data == new.data and old.taught != new.taught):
            raise InputError(
                f"Site '{name}' has another {[*changes, 'min_class_size'][0]} than this run began "
                "with. Put the old one back, or start a new run."
            )
