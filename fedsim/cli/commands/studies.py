"""The commands that make many runs, to answer one question."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedsim.cli.options import (
    CacheOption,
    ConfigOption,
    DataOption,
    DemoOption,
    JsonOption,
    PresetOption,
    SetOption,
    TaskOption,
    WorkspaceOption,
    gather,
)
from fedsim.cli.program import Commands
from fedsim.errors import InputError, RunError
from fedsim.hosting.console import note, show

SeedsOption = Annotated[
    str | None, Option(metavar="N", help="How many (default: 3), or which, as in 0,1,5-7.")
]
FoldsOption = Annotated[
    int | None, Option(metavar="K", min=2, max=100, help="Cross-validate, with one seed.")
]
WorkersOption = Annotated[
    str, Option(metavar="A,B", help="One run at a time on each, as in cuda:0,cuda:1.")
]
TablesOption = Annotated[
    Path | None, Option(metavar="DIR", help="Write CSV, Markdown, LaTeX and figures there.")
]
PlanOption = Annotated[bool, Option("--dry-run", help="Show the plan, and run nothing.")]


def compare(
    factors: Annotated[
        str | None,
        Argument(metavar="[FACTORS]", help="With --search: those to try. Default: 0.3,1,3."),
    ] = None,
    data: DataOption = None,
    demo: DemoOption = None,
    study: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="baselines, privacy, components, fusion, contrast, orders or dcrm-vit.",
        ),
    ] = None,
    methods: Annotated[
        str | None, Option(metavar="A,B", help="The others are tested against the first.")
    ] = None,
    seeds: SeedsOption = None,
    folds: FoldsOption = None,
    orders: Annotated[
        str | None, Option(metavar="A,B", help="Schedules, such as chronological,reverse.")
    ] = None,
    varied: Annotated[
        list[str] | None,
        Option("--vary", metavar="KEY=A,B", help="Try each value of a setting. Repeatable."),
    ] = None,
    task: TaskOption = None,
    preset: PresetOption = None,
    assignments: SetOption = None,
    config: ConfigOption = None,
    score: Annotated[
        str | None,
        Option(metavar="KEY", help="What to test. Default: balanced accuracy in a site, or Dice."),
    ] = None,
    search: Annotated[
        bool, Option("--search", help="Choose each row's learning rate on validation data.")
    ] = False,
    validation: Annotated[
        bool, Option("--validation", help="For tuning: show no test score.")
    ] = False,
    devices: WorkersOption = "auto",
    dry_run: PlanOption = False,
    to: TablesOption = None,
    workspace: WorkspaceOption = None,
    cache: CacheOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run methods over seeds, orders and settings, and test their differences.

    Give the same command again to go on where it stopped.
    """
    from server.compare.comparison import Comparison, print_plan
    from server.compare.design import FACTORS, Request
    from server.compare.results.tables import print_comparison
    from server.store import Workspace

    if factors is not None and not search:
        raise InputError(
            f"'{factors}' belongs to no option. Write lists without spaces, as in --methods "
            "routed,local, and a learning rate's factors after --search."
        )
    factors = FACTORS if search and factors is None else factors
    request = Request(
        study, methods, orders, varied or [], seeds, folds, score, validation, factors
    )
    places = {"data": data, "demo": demo or (None if data else "lesions"), "cache": cache}
    options = gather(assignments, flags={"task": task}, preset=preset, config=config, **places)
    comparison = Comparison(request, options, Workspace(workspace), devices, to)
    if dry_run:
        show(comparison.plan(), print_plan, as_json=as_json)
        return
    result = comparison.finish()
    show(result, print_comparison, as_json=as_json)
    if comparison.folder:
        comparison.folder.write(result)
        note(f"Tables and figures are in {to}.")
    _fail_for(result["failed"])


def reproduce(
    paper: Annotated[str, Argument(metavar="PAPER", help="dk-ddil.")],
    data: Annotated[
        Path, Option(metavar="DIR", help="Office-Home, Skin or Cyst-X, from 'fedsim import'.")
    ],
    methods: Annotated[
        str | None, Option(metavar="A,B", help="Baselines to add, or all with published figures.")
    ] = None,
    seeds: Annotated[
        str | None, Option(metavar="N", help="How many (default: 5), or which, as in 0,1,5-7.")
    ] = None,
    assignments: SetOption = None,
    config: ConfigOption = None,
    devices: WorkersOption = "auto",
    dry_run: PlanOption = False,
    to: TablesOption = None,
    workspace: WorkspaceOption = None,
    cache: CacheOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a paper's recipe, and print its figures beside ours.

    Give the same command again to go on where it stopped.
    """
    from fedsim.api.studies import refuse_download
    from server.compare.reproduction import Reproduction, check_paper, print_reproduction_plan
    from server.compare.results.tables import print_comparison
    from server.store import Workspace

    check_paper(paper)
    refuse_download(data.expanduser().resolve())
    options = gather(assignments, config=config, data=data, cache=cache)
    store = Workspace(workspace)
    reproduction = Reproduction(
        options, store, methods=methods, seeds=seeds, devices=devices, to=to
    )
    if dry_run:
        show(reproduction.plan(), print_reproduction_plan, as_json=as_json)
        return
    result = reproduction.finish()
    show(result, print_comparison, as_json=as_json)
    if reproduction.folder:
        reproduction.folder.write(result)
        note(f"Tables and figures are in {to}.")
    _fail_for(result["failed"])


def validate(
    data: DataOption = None,
    demo: DemoOption = None,
    method: Annotated[
        str | None, Option(metavar="NAME", help="One in which sites take turns. Default: routed.")
    ] = None,
    schedule: Annotated[
        str | None, Option(metavar="NAME", help="The others' order. Default: chronological.")
    ] = None,
    seeds: SeedsOption = None,
    folds: FoldsOption = None,
    task: TaskOption = None,
    preset: PresetOption = None,
    assignments: SetOption = None,
    config: ConfigOption = None,
    devices: WorkersOption = "auto",
    dry_run: PlanOption = False,
    to: Annotated[
        Path | None, Option(metavar="DIR", help="Write text, Markdown, CSV and JSON there.")
    ] = None,
    workspace: WorkspaceOption = None,
    cache: CacheOption = None,
    as_json: JsonOption = False,
) -> None:
    """Leave out each hospital in turn, and test the others' model there.

    Give the same command again to go on where it stopped.
    """
    from server.compare.comparison import print_plan
    from server.compare.validation.running import Validation
    from server.compare.validation.tables import print_validation
    from server.store import Workspace

    places = {"data": data, "demo": demo or (None if data else "lesions"), "cache": cache}
    flags = {"method": method, "schedule": schedule, "task": task}
    options = gather(assignments, flags=flags, preset=preset, config=config, **places)
    store = Workspace(workspace)
    validation = Validation(options, store, seeds=seeds, folds=folds, devices=devices, to=to)
    if dry_run:
        show([job.as_json() for job in validation.jobs], print_plan, as_json=as_json)
        return
    result = validation.finish()
    show(result, print_validation, as_json=as_json)
    if validation.folder:
        validation.folder.write(result)
        note(f"The tables are in {to}.")
    _fail_for(result["failed"])


def _fail_for(failed: list[str]) -> None:
    if failed:
        raise RunError(
            f"{len(failed)} of the runs failed, and are left out. Their errors are "
            "above. The same command tries them again."
        )


COMMANDS: Commands = {"compare": compare, "reproduce": reproduce, "validate": validate}
