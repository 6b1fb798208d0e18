"""The commands that hand a model on, and use it."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, Option

from fedsim.cli.options import DEVICE, DeviceOption, RunArgument, WorkspaceOption
from fedsim.cli.program import Commands
from fedsim.errors import InputError
from fedsim.hosting.console import (
    fedsim_command,
    note,
    print_csv,
    print_json,
    show,
    status_line,
    tracked,
)

if TYPE_CHECKING:
    from sites.inference.inputs import Input
    from sites.inference.trained import TrainedModel

_Item = TypeVar("_Item")
_Rows = list[dict[str, Any]]
_Model = Annotated[Path, Argument(metavar="MODEL", help="A folder that 'fedsim export' wrote.")]
_Backbone = Annotated[
    Path | None,
    Option(metavar="DIR", help="The backbone's weights, if they are not where the run had them."),
]
_Files = Annotated[list[Path], Argument(metavar="FILE...", help="Images, volumes or folders.")]
_Series = Annotated[
    list[str] | None,
    Option(metavar="TEXT", help="The DICOM series to read, in place of the model's own rule."),
]
_CtWindow = Annotated[
    bool | None,
    Option(
        "--ct-window/--no-ct-window",
        help="For a model that does not record it: whether it learnt from CT in DICOM files.",
        show_default=False,
    ),
]
_Site = Annotated[
    str | None,
    Option(metavar="NAME", help="Weight the probabilities by this site's mix of classes."),
]
_Prevalence = Annotated[
    list[str] | None,
    Option(metavar="CLASS=SHARE", help="Weight them by this mix. Repeat it for each class."),
]
_SkipBadFiles = Annotated[
    bool, Option("--skip-bad-files", help="Leave out the cases that get no answer.")
]
_OneSeries = Annotated[
    str | None, Option(metavar="TEXT", help="The DICOM series, in place of the model's rule.")
]
_SitesCache = Annotated[
    Path | None, Option(metavar="DIR", help="The sites' cache, if the run had another.")
]
_Json = Annotated[bool, Option("--json", help="Print JSON in place of a table.")]
_Csv = Annotated[bool, Option("--csv", help="Print CSV in place of a table.")]


def export(
    run_id: RunArgument = None,
    to: Annotated[Path | None, Option(metavar="DIR", help="A new or empty folder.")] = None,
    form: Annotated[
        str, Option("--format", metavar="NAME", help="fedsim, or onnx for a model.onnx as well.")
    ] = "fedsim",
    site: Annotated[
        str | None, Option(metavar="NAME", help="For a run of 'local': whose model.")
    ] = None,
    model: Annotated[
        Path | None,
        Option(metavar="DIR", help="ONNX: add the file to this model, in place of a run's."),
    ] = None,
    check_on: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="ONNX: also check the file on these images. Repeatable."),
    ] = None,
    backbone: _Backbone = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Write a run's model as a folder that can be handed on."""
    from fedsim.api.models.exporting import write_model
    from fedsim.io.export import CARD

    with status_line() as say:
        given = to, model, form, site, check_on or (), backbone, workspace
        folder, run_id, graph = write_model(run_id, *given, say)
    if run_id:
        size = sum(file.stat().st_size for file in folder.iterdir())
        print(f"The model of run {run_id} is in {folder} ({size / 1e6:.1f} MB).")
        print(f"Its results and limits are in {folder / CARD}.")
        print(f"To use it: {fedsim_command('predict', str(folder))} FILE...")
    if graph:
        print(graph.summary(folder))


def finish(
    folder: _Model,
    data: Annotated[
        Path, Option(metavar="DIR", help="Your site's folder, your kit, or a federation.")
    ],
    to: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    site: Annotated[
        str | None, Option(metavar="NAME", help="Your site's name in the model's run.")
    ] = None,
    cache: Annotated[
        Path | None, Option(metavar="DIR", help="The site's cache, if the run had another.")
    ] = None,
    backbone: _Backbone = None,
    device: Annotated[str | None, DEVICE] = None,
    as_json: _Json = False,
) -> None:
    """Finish a private model on your hospital's exact data. Nothing is sent or spent."""
    from fedsim.io.export import Export, check_place
    from sites.inference.finish import finishing
    from sites.inference.finish.hospital import Place
    from sites.inference.finish.summary import finished_card, print_finished

    check_place(to := to.expanduser())
    shared, place = Export.read(folder.expanduser()), Place(data, site, cache, backbone, device)
    with status_line() as say:
        own, result, _ = finishing.finish(shared, place, say)
    own.write(to, finished_card(own.manifest, result))
    show(result, print_finished, as_json=as_json)
    note(f"The finished model is in {to}. {own.manifest.warning}")
    note(f"To use it: {fedsim_command('predict', str(to))} FILE...")


def predict(
    folder: _Model,
    files: _Files,
    masks: Annotated[
        Path | None, Option(metavar="DIR", help="Segmentation: write each image's mask here.")
    ] = None,
    attention: Annotated[
        Path | None, Option(metavar="DIR", help="Write each image under its attention map here.")
    ] = None,
    site: _Site = None,
    prevalence: _Prevalence = None,
    threshold: Annotated[
        float | None,
        Option(metavar="P", help="Screen from this probability, in place of the run's threshold."),
    ] = None,
    series: _Series = None,
    ct_window: _CtWindow = None,
    backbone: _Backbone = None,
    device: DeviceOption = "auto",
    as_json: _Json = False,
    as_csv: _Csv = False,
) -> None:
    """Classify or segment images with an exported model."""
    from sites.inference.predict.rows import predicted_rows
    from sites.inference.prevalence import parse_prevalence
    from sites.inference.trained import TrainedModel

    printer = _printer(as_json, as_csv)
    shares = parse_prevalence(prevalence) if prevalence else None
    model = TrainedModel.open(folder, backbone, device, ct_window, site, shares, threshold)
    inputs = _find(model, files, series)
    rows = list(tracked(predicted_rows(model, inputs, masks, attention), len(inputs)))
    if model.task.has_masks and not masks:
        note("To get the masks themselves, give --masks DIR.")
    for kind, written in (("Masks", masks), ("Attention maps", attention)):
        if written and not all(row["error"] for row in rows):
            note(f"{kind} are in {written}.")
    if any("seg" in row for row in rows):
        note("The DICOM SEG files hold each patient's name and id, as the images do.")
    _finish(rows, printer)


def zero_shot(
    folder: _Model,
    files: _Files,
    prompts: Annotated[
        list[str], Option("--prompt", metavar="TEXT", help="Describes one class. Give two or more.")
    ],
    clip: Annotated[
        Path | None,
        Option(metavar="PATH", help="CLIP's folder or checkpoint, if not where the run had it."),
    ] = None,
    series: _Series = None,
    ct_window: _CtWindow = None,
    backbone: _Backbone = None,
    device: DeviceOption = "auto",
    as_json: _Json = False,
    as_csv: _Csv = False,
) -> None:
    """Classify images by text prompts, through CLIP."""
    from sites.inference.predict.rows import zero_shot_rows
    from sites.inference.trained import TrainedModel

    printer = _printer(as_json, as_csv)
    model = TrainedModel.open(folder, backbone, device, ct_window)
    inputs = _find(model, files, series)
    rows = zero_shot_rows(model, inputs, prompts, clip)
    _finish(list(tracked(rows, len(inputs))), printer)


def evaluate(
    folder: _Model,
    data: Annotated[
        Path, Argument(metavar="DIR", help="Your labelled images, laid out as a site.")
    ],
    to: Annotated[Path, Option(metavar="FILE", help="The page.")] = Path("evaluation.html"),
    positive: Annotated[
        list[str] | None,
        Option(metavar="CLASS", help="A class that the model lacks, and screening should flag."),
    ] = None,
    negative: Annotated[
        list[str] | None,
        Option(metavar="CLASS", help="A class that it lacks, and screening should not flag."),
    ] = None,
    site: _Site = None,
    prevalence: _Prevalence = None,
    subgroups: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Also score by this column or tag, as age:40,60. Repeatable."),
    ] = None,
    sensitivity: Annotated[
        float | None,
        Option(metavar="SHARE", help="Choose your own screening threshold for this, such as 0.95."),
    ] = None,
    against: Annotated[
        Path | None, Option(metavar="MODEL", help="Compare it with this model, on the same cases.")
    ] = None,
    case_scores: Annotated[
        Path | None, Option(metavar="FILE", help="Write each case's answer to this new CSV file.")
    ] = None,
    skip_bad_files: _SkipBadFiles = False,
    series: _OneSeries = None,
    ct_window: _CtWindow = None,
    cache: _SitesCache = None,
    backbone: _Backbone = None,
    device: DeviceOption = "auto",
    as_json: _Json = False,
) -> None:
    """Score an exported model on your own labelled data. Nothing is sent."""
    from sites.inference.evaluate import case_scores as table
    from sites.inference.evaluate import evaluation
    from sites.inference.evaluate.own_data import Choices
    from sites.inference.evaluate.page import check_place, write_page
    from sites.inference.evaluate.verdict import print_evaluation
    from sites.inference.prevalence import parse_prevalence
    from sites.inference.trained import TrainedModel

    check_place(to)
    if case_scores:
        table.check_place(case_scores := case_scores.expanduser())
    shares = parse_prevalence(prevalence) if prevalence else None
    model = TrainedModel.open(folder, backbone, device, ct_window, site, shares)
    other = model.beside(against, backbone, device, ct_window) if against else None
    declared = positive or [], negative or []
    choices = Choices(*declared, skip_bad_files, series, cache, subgroups or [], sensitivity)
    result, sites = evaluation.evaluate(model, data, choices, _track, other)
    kept = write_page(to, result)
    show(result, print_evaluation, as_json=as_json)
    note(f"The page is in {to}." + (f" The one that was there is kept as {kept}." if kept else ""))
    if case_scores:
        table.write_case_scores(case_scores, sites, [*result["pooled"]["subgroups"]])
        note(f"Each case's answer is in {case_scores}. It names files and patients: keep it here.")


def monitor(
    folder: _Model,
    data: Annotated[
        Path, Argument(metavar="DIR", help="One hospital's new images, with or without labels.")
    ],
    site: Annotated[
        str | None, Option(metavar="NAME", help="Your site's name, if the model learnt from it.")
    ] = None,
    skip_bad_files: _SkipBadFiles = False,
    series: _OneSeries = None,
    ct_window: _CtWindow = None,
    cache: _SitesCache = None,
    workspace: Annotated[
        Path | None,
        Option(metavar="DIR", help="Keep the result with the model's run here, for the dashboard."),
    ] = None,
    backbone: _Backbone = None,
    device: DeviceOption = "auto",
    as_json: _Json = False,
) -> None:
    """Say by month whether new images still suit an exported model. Nothing is sent."""
    from server.reporting.monitoring import store_watch, workspace_for
    from sites.inference.evaluate.own_data import Choices
    from sites.inference.monitor.watching import watch
    from sites.inference.monitor.wording import print_watch
    from sites.inference.trained import TrainedModel

    model = TrainedModel.open(folder, backbone, device, ct_window)
    store = workspace_for(model.manifest, workspace)
    choices = Choices(skip_bad_files=skip_bad_files, series=series, cache=cache)
    result = watch(model, data, site, choices, _track)
    show(result, print_watch, as_json=as_json)
    if store and store_watch(store, result):
        note(f"The result is kept with run {result['run']} in {store.folder}, for the dashboard.")
    elif workspace:
        note("Nothing is kept for the dashboard, as there are too few patients.")


def _track(items: Sequence[_Item]) -> Iterable[_Item]:
    return tracked(items, len(items))


def _printer(as_json: bool, as_csv: bool) -> Callable[[_Rows], None]:
    from sites.inference.predict.tables import flat_rows, print_rows

    if as_json and as_csv:
        raise InputError("Give --json or --csv, not both.")
    if as_csv:
        return lambda rows: print_csv(*flat_rows(rows))
    return print_json if as_json else print_rows


def _find(model: "TrainedModel", files: list[Path], series: list[str] | None) -> "list[Input]":
    from sites.inference.inputs import find_inputs

    inputs = find_inputs(files, model.manifest, series or ())
    for text in inputs.notes:
        note(text)
    return inputs.found


def _finish(rows: _Rows, printer: Callable[[_Rows], None]) -> None:
    printer(rows)
    if errors := [row["error"] for row in rows if row["error"]]:
        what = "cases" if "files" in rows[0] else "images"
        count = [f"No answer for {len(errors)} of {len(rows)} {what}."] if rows[1:] else []
        raise InputError("\n".join([*count, *dict.fromkeys(errors)]))


COMMANDS: Commands = {
    "export": export,
    "finish": finish,
    "predict": predict,
    "zero-shot": zero_shot,
    "evaluate": evaluate,
    "monitor": monitor,
}
