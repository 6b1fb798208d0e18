"""The commands `fedsim predict`, `fedsim zero-shot` and `fedsim evaluate`."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, Option

from fedsim.errors import InputError

if TYPE_CHECKING:
    from sites.inference.inputs import Input
    from sites.inference.trained import TrainedModel

_Item = TypeVar("_Item")

ModelArgument = Annotated[
    Path, Argument(metavar="MODEL", help="A folder that 'fedsim export' wrote.")
]
BackboneOption = Annotated[
    Path | None,
    Option(metavar="DIR", help="The backbone's weights, if they are not where the run had them."),
]
DeviceOption = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")]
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
_Json = Annotated[bool, Option("--json", help="Print JSON in place of a table.")]
_Csv = Annotated[bool, Option("--csv", help="Print CSV in place of a table.")]


def predict(
    folder: ModelArgument,
    files: _Files,
    masks: Annotated[
        Path | None, Option(metavar="DIR", help="Segmentation: write each image's mask here.")
    ] = None,
    attention: Annotated[
        Path | None, Option(metavar="DIR", help="Write each image under its attention map here.")
    ] = None,
    series: _Series = None,
    ct_window: _CtWindow = None,
    backbone: BackboneOption = None,
    device: DeviceOption = "auto",
    as_json: _Json = False,
    as_csv: _Csv = False,
) -> None:
    """Classify or segment images with an exported model."""
    from sites.inference.predict.rows import predicted_rows
    from sites.inference.trained import TrainedModel

    style = _style(as_json, as_csv)
    model = TrainedModel.open(folder, backbone, device, ct_window)
    inputs = _find(model, files, series)
    rows = list(_tracked(predicted_rows(model, inputs, masks, attention), len(inputs)))
    if model.segments and not masks:
        _note("To get the masks themselves, give --masks DIR.")
    for kind, written in (("Masks", masks), ("Attention maps", attention)):
        if written and not all(row["error"] for row in rows):
            _note(f"{kind} are in {written}.")
    _finish(rows, style)


def zero_shot(
    folder: ModelArgument,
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
    backbone: BackboneOption = None,
    device: DeviceOption = "auto",
    as_json: _Json = False,
    as_csv: _Csv = False,
) -> None:
    """Classify images by text prompts, through CLIP."""
    from sites.inference.predict.rows import zero_shot_rows
    from sites.inference.trained import TrainedModel
    from sites.inference.zero_shot import Prompts

    style = _style(as_json, as_csv)
    model = TrainedModel.open(folder, backbone, device, ct_window)
    inputs = _find(model, files, series)
    rows = zero_shot_rows(model, inputs, Prompts(model, prompts, clip))
    _finish(list(_tracked(rows, len(inputs))), style)


def evaluate(
    folder: ModelArgument,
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
    skip_bad_files: Annotated[
        bool, Option("--skip-bad-files", help="Leave out the cases that get no answer.")
    ] = False,
    series: Annotated[
        str | None, Option(metavar="TEXT", help="The DICOM series, in place of the model's rule.")
    ] = None,
    ct_window: _CtWindow = None,
    cache: Annotated[
        Path | None, Option(metavar="DIR", help="The sites' cache, if the run had another.")
    ] = None,
    backbone: BackboneOption = None,
    device: DeviceOption = "auto",
    as_json: _Json = False,
) -> None:
    """Score an exported model on your own labelled data. Nothing is sent."""
    from fedsim.hosting.console import print_json
    from sites.inference.evaluate import evaluation
    from sites.inference.evaluate.own_data import Choices
    from sites.inference.evaluate.page import check_place, write_page
    from sites.inference.printing import print_evaluation
    from sites.inference.trained import TrainedModel

    check_place(to)
    model = TrainedModel.open(folder, backbone, device, ct_window)
    choices = Choices(positive or [], negative or [], skip_bad_files, series, cache)
    result = evaluation.evaluate(model, data, choices, lambda cases: _tracked(cases, len(cases)))
    kept = write_page(to, result)
    (print_json if as_json else print_evaluation)(result)
    _note(f"The page is in {to}." + (f" The one that was there is kept as {kept}." if kept else ""))


def _style(as_json: bool, as_csv: bool) -> str:
    if as_json and as_csv:
        raise InputError("Give --json or --csv, not both.")
    return "json" if as_json else "csv" if as_csv else "table"


def _find(model: "TrainedModel", files: list[Path], series: list[str] | None) -> "list[Input]":
    from sites.inference.inputs import find_inputs
    from sites.inference.series import SeriesRule

    rule = SeriesRule.of(model.manifest, series or ())
    inputs = find_inputs(files, rule, volumes=model.manifest.is_volume)
    for note in inputs.notes:
        _note(note)
    return inputs.found


def _tracked(items: Iterable[_Item], total: int) -> Iterable[_Item]:
    from rich.progress import track

    from fedsim.hosting.console import plain_console

    console = plain_console(stderr=True)
    if console.is_terminal:
        return track(items, "Reading", total, console=console, transient=True)
    return items


def _finish(rows: list[dict[str, Any]], style: str) -> None:
    from fedsim.hosting.console import print_json
    from fedsim.io.spreadsheets import to_csv
    from sites.inference.printing import flat_rows, print_rows

    if style == "json":
        print_json(rows)
    elif style == "csv":
        # stdout adds the system's own line ends.
        print(to_csv(*flat_rows(rows)).replace("\r\n", "\n"), end="")
    else:
        print_rows(rows)
    if errors := [row["error"] for row in rows if row["error"]]:
        count = [f"No answer for {len(errors)} of {len(rows)} images."] if rows[1:] else []
        raise InputError("\n".join([*count, *dict.fromkeys(errors)]))


def _note(text: str) -> None:
    from fedsim.hosting.console import plain_console

    plain_console(stderr=True).print(text)
