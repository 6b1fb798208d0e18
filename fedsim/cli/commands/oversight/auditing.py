"""The command that holds what the server stored against the sites' own cases."""

import os
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fedsim.cli.options import DeviceOption, JsonOption, RunArgument, WorkspaceOption
from fedsim.errors import InputError
from fedsim.hosting.console import show, status_line

if TYPE_CHECKING:
    from fedsim.settings.sections import Settings
    from server.store import Workspace
    from server.store.tables import Run
    from sites.inference.audit.stored import Stored

_DATA = "The run's federation or some of its sites, one site's folder, or a hospital's kit."


def audit(
    data: Annotated[Path, Option(metavar="DIR", help=_DATA)],
    run_id: RunArgument = None,
    workspace: WorkspaceOption = None,
    cache: Annotated[
        Path | None, Option(metavar="DIR", help="The sites' cache. Default: the run's own.")
    ] = None,
    backbone: Annotated[
        Path | None,
        Option(metavar="DIR", help="The backbone's weights, if not where the run had them."),
    ] = None,
    clip: Annotated[
        Path | None,
        Option(metavar="PATH", help="CLIP's folder or checkpoint, if not where the run had it."),
    ] = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Test whether what the server stored shows who was trained on. Nothing is sent or spent."""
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
    with status_line() as working:
        result = report.audit(stored, specs, cache_folder(cache or kits or own), device, working)
    show(result, report.print_audit, as_json=as_json)


def _settings(record: dict[str, Any], backbone: Path | None, clip: Path | None) -> "Settings":
    """The run's, with its models where they lie on this machine."""
    from fedsim.methods.own import anchor_method, own_method
    from fedsim.methods.resolving import changed, read_settings

    if (own := own_method(record["method"])) and (file := os.environ.get("FEDSIM_METHOD_FILE")):
        record = record | {"method": anchor_method(f"{file}:{own[1]}")}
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
