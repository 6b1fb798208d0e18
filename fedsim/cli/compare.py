"""The command `fedsim compare`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fedsim.cli import options as shared
from fedsim.errors import InputError, RunError, suggest

if TYPE_CHECKING:
    from server.compare.design import Row
    from server.compare.jobs import Job
    from server.store.workspace import Workspace


def compare(
    data: shared.DataOption = None,
    demo: shared.DemoOption = None,
    study: Annotated[
        str | None,
        Option(metavar="NAME", help="baselines, components, fusion, contrast, orders or dcrm-vit."),
    ] = None,
    methods: Annotated[
        str | None, Option(metavar="A,B", help="The others are tested against the first.")
    ] = None,
    seeds: Annotated[
        str | None, Option(metavar="N", help="How many (default: 3), or which, as in 0,1,5-7.")
    ] = None,
    folds: Annotated[
        int | None, Option(metavar="K", min=2, max=100, help="Cross-validate, with one seed.")
    ] = None,
    orders: Annotated[
        str | None, Option(metavar="A,B", help="Schedules, such as chronological,reverse.")
    ] = None,
    varied: Annotated[
        list[str] | None,
        Option("--vary", metavar="KEY=A,B", help="Try each value of a setting. Repeatable."),
    ] = None,
    task: shared.TaskOption = None,
    preset: shared.PresetOption = None,
    assignments: shared.SetOption = None,
    config: shared.ConfigOption = None,
    score: Annotated[
        str | None, Option(metavar="KEY", help="What to test. Default: balanced accuracy, or Dice.")
    ] = None,
    validation: Annotated[
        bool, Option("--validation", help="For tuning: show no test score.")
    ] = False,
    devices: Annotated[
        str, Option(metavar="A,B", help="One run at a time on each, as in cuda:0,cuda:1.")
    ] = "auto",
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan, and run nothing.")] = False,
    to: Annotated[
        Path | None, Option(metavar="DIR", help="Write CSV, Markdown, LaTeX and figures there.")
    ] = None,
    workspace: shared.WorkspaceOption = None,
    cache: shared.CacheOption = None,
    as_json: shared.JsonOption = False,
) -> None:
    """Run methods over seeds, orders and settings, and test their differences.

    Give the same command again to go on where it stopped.
    """
    from fedsim.hosting.console import plain_console, print_json
    from fedsim.settings.files import parse_assignment
    from server.compare import progress as display
    from server.compare.design import Request, design
    from server.compare.jobs import plan_jobs
    from server.compare.results import comparison
    from server.compare.results.folder import Folder
    from server.compare.results.tables import print_comparison
    from server.embedded import Embedded
    from server.planning.options import Options
    from server.store.workspace import Workspace

    if not (study or methods or orders or varied or seeds or folds):
        raise InputError(
            "Say what to compare, as in --methods routed,local, --vary train.epochs=2,6 "
            "or --study baselines."
        )
    options = Options.gather(
        data=data,
        demo=demo or (None if data else "lesions"),
        preset=preset,
        config=config,
        flags={"task": task},
        settings=dict(map(parse_assignment, assignments or [])),
        cache=cache,
    )
    store, federation = Workspace(workspace), Embedded.open(options)
    request = Request(study, methods, orders, varied or [], seeds, folds)
    rows = design(request, options, federation.settings, len(federation.sites))
    tested, chosen = _score(score, rows, validation), _devices(devices)
    jobs = plan_jobs(rows, options, federation, store, chosen[0])
    folder = to and Folder(
        to, [job.subject for job in jobs], "validation" if validation else "test"
    )
    if folder:
        folder.check()
    if dry_run:
        display.print_plan(jobs, as_json=as_json)
        return
    if folder:
        folder.prepare()
    _finish(jobs, store, chosen)
    result = comparison.gather(
        store, rows, jobs, federation.roster, study=study, score=tested, validation=validation
    )
    if as_json:
        print_json(result)
    else:
        print_comparison(plain_console(), result)
    if folder:
        folder.write(result)
        print(f"Tables and figures are in {to}.", file=sys.stderr)
    if result["failed"]:
        raise RunError(
            f"{len(result['failed'])} of the runs failed, and are left out. Their errors are "
            "above. The same command tries them again."
        )


def _score(given: str | None, rows: "list[Row]", validation: bool) -> str:
    from server.compare.results.analysis import DEFAULT_SCORE, SCREENING, score_names

    task = rows[0].runs[0].task
    names = score_names([row.runs[0] for row in rows], validation=validation)
    if given is not None and given not in names:
        advice = suggest(given, names)
        if given in SCREENING and task == "classification" and not validation:
            advice = "Name the malignant classes, as in --set positive=malignant."
        raise InputError(f"--score names '{given}', which is no score here. {advice}")
    return given or (names[0] if validation else DEFAULT_SCORE[task])


def _devices(text: str) -> list[str]:
    from fedsim.backbone.device import choose_device

    names = [name.strip() for name in text.split(",")]
    try:
        for name in names:
            choose_device(name)
    except InputError as error:
        raise InputError(str(error).replace("--device ", "--devices ")) from None
    return names


def _finish(jobs: "list[Job]", store: "Workspace", devices: list[str]) -> None:
    from server.compare.progress import JobDisplay
    from server.compare.workers import carry_out

    left = [job for job in jobs if not job.finished]
    numbers = iter(range(1 + len(jobs) - len(left), 1 + len(jobs)))
    try:
        with JobDisplay() as display:

            def begin(job: "Job", device: str) -> JobDisplay:
                where = f", on {device}" if devices[1:] else ""
                display.say(f"Run {next(numbers)} of {len(jobs)}: {job.title}{where}")
                return display

            for job, outcome in carry_out(left, store, devices, begin):
                job.run, job.finished = outcome.run, outcome.error is None
                if outcome.error:
                    display.say(f"{job.title} failed: {outcome.error}")
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        raise
