"""Hold what sites say of themselves against what they said before, and against each other."""

from collections import Counter
from collections.abc import Mapping

from fedsim.config import Settings
from fedsim.errors import InputError, first_few, suggest
from fedsim.methods import method_type
from fedsim.protocol import SOLE_STRUCTURE, Description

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
    volumes = [name for name, site in sites.items() if site.is_volume]
    if volumes and (flat := [name for name in sites if name not in volumes]):
        raise InputError(
            f"One model cannot learn from both 2D images (at {first_few(flat)}) and 3D volumes "
            f"(at {first_few(volumes)}). Make a federation of each kind."
        )
    for field, words in _SOFTWARE.items():
        values = {name: getattr(site.software, field) for name, site in sites.items()}
        usual = Counter(values.values()).most_common(1)[0][0]
        if odd := [name for name, value in values.items() if value != usual]:
            raise InputError(
                f"There is another {words} at {first_few(odd)} than at the other sites. "
                "Install the same everywhere."
            )


def check_federation(sites: Descriptions, settings: Settings) -> None:
    """Refuse, before any training, sites that cannot learn together."""
    if small := [site for site in sites.values() if not site.taught]:
        counts = first_few(f"'{site.site}' ({site.splits['train']})" for site in small)
        floors = " or ".join(map(str, sorted({site.min_class_size for site in small})))
        advice = "accept that with --set min_class_size=1"
        if own := [site.site for site in small if site.min_class_size > settings.min_class_size]:
            advice = f"ask {first_few(own)} to lower the site's own min_class_size"
        raise InputError(
            f"Too few training cases at {counts}: a site needs at least {floors} in one class, or "
            f"what it sends would describe single patients. Add cases, leave the site out, or "
            f"{advice}."
        )
    labels = {label for site in sites.values() for label in site.classes}
    if settings.task == "classification" and len(labels) < 2:
        raise InputError(
            f"Every case has the label '{labels.pop()}', so there is nothing to tell apart. "
            "Check with 'fedsim check' that the labels are read as you meant."
        )
    if settings.task == "segmentation" and SOLE_STRUCTURE in labels and len(labels) > 1:
        sole = [name for name, site in sites.items() if SOLE_STRUCTURE in site.classes]
        raise InputError(
            f"The masks at {first_few(sole)} hold one structure, and those elsewhere hold "
            f"{first_few(sorted(labels - {SOLE_STRUCTURE}))}. Say which values are the same "
            "structure, under [structures] in federation.toml, as in lesion = [1, 255]."
        )
    if settings.zero_shot.model and any(site.is_volume for site in sites.values()):
        raise InputError("CLIP reads images, and these sites hold volumes. Unset zero_shot.model.")
    _check_scoring(sites, settings, labels)


def _check_scoring(sites: Descriptions, settings: Settings, labels: set[str]) -> None:
    if settings.positive and settings.task == "segmentation":
        raise InputError("positive names classes, and segmentation has none. Leave it out.")
    for name in (name for name in settings.positive if name not in labels):
        raise InputError(
            f"positive names '{name}', which is no class. {suggest(name, labels)} "
            """Several go in a list: --set 'positive=["a", "b"]'."""
        )
    if settings.positive and labels <= set(settings.positive):
        raise InputError("positive names every class. Leave out those that are not malignant.")
    for name in settings.subgroups:
        if not any(name in site.subgroups for site in sites.values()):
            raise InputError(
                f"subgroups names '{name}', but no site's table has values in such a column. "
                """Check its spelling. Several go in a list: --set 'subgroups=["a", "b"]'."""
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
        if changes or old.taught != new.taught:
            raise InputError(
                f"Site '{name}' has another {[*changes, 'min_class_size'][0]} than this run began "
                "with. Put the old one back, or start a new run."
            )
