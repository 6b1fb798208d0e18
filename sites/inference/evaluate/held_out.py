"""Which of the cases that are to be evaluated the model has learnt from."""

from collections.abc import Sequence
from pathlib import Path

from fedsim.errors import InputError
from fedsim.io.export import ModelManifest
from fedsim.settings.sections import Settings
from sites.gate import Kept, admit, examine, kept_by


def taught_cases(
    model: ModelManifest, settings: Settings, sites: Sequence[Kept], cache: Path
) -> list[Kept]:
    """The run's lists of cases: from its cache, or drawn again from `sites` and proved.

    A site of the model for which there is neither is missing.
    """
    named = (sites[0].spec.model_copy(update={"name": name}) for name in model.sites)
    known = [kept for spec in named if (kept := kept_by(model.run, spec, cache))]
    lost = {name: own for name, own in model.data.items() if name not in _names(known)}
    by_content = {own.content: name for name, own in lost.items()}
    # The run may have left out copies, so a site of the same name is tried too.
    names = [by_content.get(site.manifest.content(), site.spec.name) for site in sites]
    suspects = {name: site for name, site in zip(names, sites, strict=True) if name in lost}
    examined = [
        examine(site.spec.model_copy(update={"name": name}), settings)
        for name, site in suspects.items()
    ]
    drawn = admit(examined, settings, None).manifests if examined else {}
    for name, site in suspects.items():
        again = drawn.get(name, site.manifest)
        if again.fingerprint() == lost[name].data:
            known.append(Kept(site.spec.model_copy(update={"name": name}), again, site.pictures))
        elif lost[name].content in (site.manifest.content(), again.content()):
            raise InputError(
                f"{site.spec.path} holds the cases that the model learnt from as '{name}', and "
                "which of them were held out cannot be worked out here. Give --cache the cache "
                "of that run, or evaluate other cases."
            )
    return known


def _names(sites: Sequence[Kept]) -> set[str]:
    return {site.spec.name for site in sites}
