"""Hold what the server stored against the sites' own cases."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.api.arguments import Data, File, Json, beside_run, maybe_path, open_workspace
from fedsim.errors import InputError

if TYPE_CHECKING:
    from fedsim.settings.sections import Settings
    from server.store import Workspace
    from server.store.tables import Run
    from sites.inference.audit.stored import Stored


def audit(
    data: Data,
    run: str | None = None,
    *,
    workspace: File | None = None,
    cache: File | None = None,
    backbone: File | None = None,
    clip: File | None = None,
    device: str = "auto",
) -> Json:
    """Test whether what the server stored shows who was trained on. Nothing is sent or spent.

    `data` is the run's federation or tables, one site's folder, or a hospital's kit. `backbone`
    and `clip` are the weights, if they are not where the run had them.
    """
    if not (folder := beside_run(open_workspace(workspace), run, data, cache)):
        raise InputError("Give the data that the run learnt from.")
    return audited(
        folder,
        run,
        maybe_path(workspace),
        maybe_path(cache),
        maybe_path(backbone),
        maybe_path(clip),
        device,
        lambda _step: None,
    )


def audited(
    data: Path,
    run_id: str | None,
    workspace: Path | None,
    cache: Path | None,
    backbone: Path | None,
    clip: Path | None,
    device: str,
    working: Callable[[str], None],
) -> Json:
    """`working` is told of each step."""
    from server.planning.options import Options
    from server.store import Workspace

    store = Workspace(workspace)
    run = store.load_finished(run_id)

    from sites.cache.folder import cache_folder
    from sites.inference.audit import report
    from sites.inference.audit.finding import sites_in

    options = Options.model_validate(run.options)
    stored = _stored(store, run, _settings(run.settings, backbone, clip), cache)
    specs, kits = sites_in(data, stored, options.guests)
    own = options.cache if options.cache and os.access(options.cache, os.W_OK) else None
    return report.audit(stored, specs, cache_folder(cache or kits or own), device, working)


def _settings(record: dict[str, Any], backbone: Path | None, clip: Path | None) -> "Settings":
    """The run's, with its models where they lie on this machine."""
    from fedsim.methods.own import anchor_method, own_method
    from fedsim.methods.resolving import changed, read_settings

    own = own_method(record["method"])
    if own and own.file and (file := os.environ.get("FEDSIM_METHOD_FILE")):
        record = record | {"method": anchor_method(f"{file}:{own.name}")}
    settings, places = read_settings(record), {}
    name = str(backbone.expanduser().resolve()) if backbone else settings.backbone.name
    if Path(name).is_absolute() and not Path(name).exists():
        raise InputError(f"{name} is not here. Give --backbone a folder with the run's weights.")
    if clip and not settings.zero_shot.model:
        raise InputError("This run has no sums for CLIP. Leave out --clip.")
    if clip:
        from fedsim.backbone import exact_name

        place = str(clip.expanduser().resolve())
        checkpoint = {"zero_shot.model": exact_name(settings.zero_shot), "zero_shot.weights": place}
        folder = {"zero_shot.model": place, "zero_shot.weights": None}
        places = dict[str, Any](folder if clip.expanduser().is_dir() else checkpoint)
    return changed(settings, places | {"backbone.name": name})


def _stored(store: "Workspace", run: "Run", settings: "Settings", cache: Path | None) -> "Stored":
    from fedsim.methods.base import Contribution, Model, Turn
    from fedsim.methods.registry import build_method
    from fedsim.methods.returning import summed
    from fedsim.statistics.moments import as_reply
    from fedsim.tensors import from_bytes
    from server.coordination.contributions import Contributions, alignment_moments
    from server.embedded import read_statistics
    from server.planning.plan import Plan
    from server.store import Journal
    from sites.inference.audit.stored import Stored

    plan = Plan.of(run)
    last = len(plan.stages)
    kept = {name: from_bytes(each) for name, each in read_statistics(store, run.id, cache).items()}
    method = build_method(settings, next(iter(plan.sites.values())).software.shape)
    turns = Contributions(method, plan, kept.__getitem__)
    contributions, alignments = dict[str, Contribution](), {}
    for stage, name in plan.standing(last):
        site, part = plan.sites[name], turns.left_by(stage)[0]
        held = Turn.of(name, plan.batch(stage, name), stage, 1, plan.scope(stage))
        part = replace(
            part,
            site=name,
            group=site.group or name,
            classes=held.classes,
            counts=held.counts,
            cases=held.cases,
        )
        if name in contributions:  # Its batches are tested as one.
            part = reduce(summed, method.absorb([contributions[name]], part))
        contributions[name] = part
        if site.software.clip:
            alignments[name] = as_reply(alignment_moments(plan, last, [name], kept.__getitem__))
    return Stored(
        run=run.id,
        parent=run.parent,
        settings=settings,
        deployed=bool(run.options.get("superlink")),
        joint=plan.joint,
        sites=plan.sites,
        contributions={name: contributions[name] for name in plan.sites},
        chosen={row.number: row.calibration["chosen"] for row in run.stages},
        alignments=alignments,
        model=Model(plan.scope(last), from_bytes(Journal(store, run.id).read("model"))),
    )
