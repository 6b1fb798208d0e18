"""Which cases a site goes on with, when a run is resumed or is made of another."""

from collections.abc import Callable
from pathlib import Path

from fedsim.protocol import Opening
from fedsim.settings.sections import Settings
from sites.cases.manifest import Manifest
from sites.cases.state import RunState
from sites.catalogue.spec import SiteSpec
from sites.errors import DataError
from sites.gate.admission import too_many_subgroups
from sites.gate.keeping import Kept, kept_by, regrouped, revised


def take_up(
    request: Opening,
    spec: SiteSpec,
    settings: Settings,
    cache: Path,
    check: Callable[[Manifest], None],
    renew: Callable[[Kept], Kept],
) -> None:
    """Write the run's list of cases, from its own or its parent's. A newcomer has neither.

    `check` raises for a list that is not the one that the server knows.
    """
    own = kept_by(request.run, spec, cache)
    # Listing the parent's cases anew would read the training images, which may be gone by now.
    kept = own or kept_by(request.parent, spec, cache)
    if not kept and spec.name in request.renew:
        raise DataError(
            f"{cache} has no list of the cases that {spec.name} had in run {request.parent}, so "
            "what is new cannot be told. Give --cache the run's own."
        )
    if not (kept and spec.name in request.data):
        return
    check(kept.manifest)
    if spec.name in request.renew and not own:
        kept = renew(kept)
    else:
        # An erasure must not wait for corrections, and an update may be for other sites.
        strict = request.action not in ("update", "erase")
        trained = request.trained.get(spec.name, 0)
        manifest = revised(kept, settings, trained=trained, may_trim=not own, strict=strict)
        kept = kept._replace(
            manifest=manifest if own else manifest.with_history(manifest.history, news=None)
        )
        if request.action == "score" and not own:
            kept = kept._replace(manifest=regrouped(kept, settings))
    if problems := too_many_subgroups(spec.name, kept.manifest):
        raise DataError([problem.text for problem in problems])
    if not own or kept.manifest != own.manifest:
        RunState(cache, request.run, spec.name).save_manifest(kept.manifest, kept.pictures)
