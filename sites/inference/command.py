"""The commands `fedsim predict`, `fedsim zero-shot` and `fedsim evaluate`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, Option

from fedsim.errors import InputError

if TYPE_CHECKING:
    from sites.case import Case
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
    backbone: BackboneOption = None,
    device: DeviceOption = "auto",
    as_json: _Json = False,
    as_csv: _Csv = False,
) -> None:
    """Classify or segment images with an exported model."""
    from sites.inference.rows import predicted_rows

    style = _style(as_json, as_csv)
    model, cases = _open(folder, files, backbone, device)
    rows = list(_tracked(predicted_rows(model, cases, masks, attention), len(cases)))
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
    backbone: BackboneOption = None,
    device: DeviceOption = "auto",
    as_json: _Json = False,
    as_csv: _Csv = False,
) -> None:
    """Classify images by text prompts, through CLIP."""
    from sites.inference.rows import zero_shot_rows
    from sites.inference.zero_shot import Prompts

    style = _style(as_json, as_csv)
    model, cases = _open(folder, files, backbone, device)
    rows = zero_shot_rows(model, cases, Prompts(model, prompts, clip))
    _finish(list(_tracked(rows, len(cases))), style)


def evaluate(
    folder: ModelArgument,
    data: Annotated[
        Path, Argument(metavar="DIR", help="Your labelled images, laid out as a site.")
    ],
    to: Annotated[Path, Option(metavar="FILE", help="The page.")] = Path("evaluation.html"),
    backbone: BackboneOption = None,
    device: DeviceOption = "auto",
    as_json: _Json = False,
) -> None:
    """Score an exported model on your own labelled data. Nothing is sent."""
    from fedsim.console import print_json
    from fedsim.files import write_atomically
    from sites.inference import evaluation
    from sites.inference.display import print_evaluation
    from sites.inference.page import evaluation_page, is_evaluation_page
    from sites.inference.trained import TrainedModel

    if to.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"Give --to a file whose name ends in .html, not {to}.")
    if to.is_dir() or not (to.parent.is_dir() and os.access(to.parent, os.W_OK)):
        raise InputError(f"Cannot write {to}. Give --to a file in a folder that you may write to.")
    if to.exists() and not is_evaluation_page(to):
        raise InputError(f"{to} exists already, and is no evaluation. Give --to another name.")
    model = TrainedModel.open(folder, backbone, device)
    result = evaluation.evaluate(model, data, lambda batches: _tracked(batches, len(batches)))
    write_atomically(to, evaluation_page(result).encode())
    (print_json if as_json else print_evaluation)(result)
    _note(f"The page is in {to}.")


def _style(as_json: bool, as_csv: bool) -> str:
    if as_json and as_csv:
        raise InputError("Give --json or --csv, not both.")
    return "json" if as_json else "csv" if as_csv else "table"


def _open(
    folder: Path, files: list[Path], backbone: Path | None, device: str
) -> "tuple[TrainedModel, list[Case]]":
    from sites.inference.inputs import find_inputs
    from sites.inference.trained import TrainedModel

    model = TrainedModel.open(folder, backbone, device)
    inputs = find_inputs(files, volumes=model.manifest.is_volume)
    for note in inputs.notes:
        _note(note)
    return model, inputs.cases


def _tracked(items: Iterable[_Item], total: int) -> Iterable[_Item]:
    from rich.progress import track

    from fedsim.console import plain_console

    console = plain_console(stderr=True)
    if console.is_terminal:
        return track(items, "Reading", total, console=console, transient=True)
    return items


def _finish(rows: list[dict[str, Any]], style: str) -> None:
    from fedsim.console import print_json
    from fedsim.spreadsheets import to_csv
    from sites.inference.display import flat_rows, print_rows

    if style == "json":
        print_json(rows)
    elif style == "csv":
        # stdout adds the system's own line ends.
        print(to_csv(*flat_rows(rows)).replace("\r\n", "\n"), end="")
    else:
        print_rows(rows)
    if errors := [row["error"] for row in rows if row["error"]]:
        count = [f"No answer for {len(errors)} of {len(rows)} images."] if rows[1:] else []
        raise InputError("\n".join([*count, *errors]))


def _note(text: str) -> None:
    from fedsim.console import plain_console

    plain_console(stderr=True).print(text)
