"""Write a model's folder, for the function and the command alike."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fedsim.api.arguments import File, listed, maybe_path, open_workspace, to_path
from fedsim.errors import InputError, suggest
from fedsim.hosting.console import note

if TYPE_CHECKING:
    from sites.inference.portable.converting import Graph

_FORMATS = ("fedsim", "onnx")


def export(
    to: File | None = None,
    run: str | None = None,
    *,
    format: str = "fedsim",
    site: str | None = None,
    model: File | None = None,
    check_on: File | Iterable[File] = (),
    backbone: File | None = None,
    workspace: File | None = None,
) -> Path:
    """Write a run's model into a new or empty folder that can be handed on, and return that.

    With `format="onnx"` it also gets a model.onnx, which is checked on made-up images and on those
    in `check_on`. The largest difference is named on stderr.

    `model` is an exported folder to add that file to, in place of `to`. `site` says
    whose model, in a run of `local`.
    """
    images, weights = [*map(to_path, listed(check_on))], maybe_path(backbone)
    place = maybe_path(to), maybe_path(model)
    folder, _, graph = write_model(
        run, *place, format, site, images, weights, workspace, lambda _: None, _argument
    )
    if graph:
        note(graph.summary(folder))
    return folder


def _argument(name: str, value: str = "") -> str:
    return f"{name}='{value}'" if value else f"`{name}`"


def _option(name: str, value: str = "") -> str:
    return "RUN" if name == "run" else f"--{name.replace('_', '-')} {value}".strip()


class Written(NamedTuple):
    folder: Path
    run: str | None
    """None if the folder was there before."""
    graph: "Graph | None"


def write_model(
    run: str | None,
    to: Path | None,
    model: Path | None,
    form: str,
    site: str | None,
    check_on: Sequence[Path],
    backbone: Path | None,
    workspace: File | None,
    say: Callable[[str], None],
    spelt: Callable[..., str] = _option,
) -> Written:
    """`spelt` names an option, with or without a value, as the user would type it."""
    from fedsim.io.export import check_place
    from server.reporting.export import export_of, write_export
    from server.reporting.wording import command_line
    from server.runs.holders import erased_since
    from sites.inference.portable import converting

    if form not in _FORMATS:
        raise InputError(f"Unknown format '{form}'. {suggest(form, _FORMATS)}")
    if form != "onnx" and (model or check_on or backbone):
        raise InputError(
            f"{spelt('model')}, {spelt('check_on')} and {spelt('backbone')} are for ONNX. "
            f"Add {spelt('format', 'onnx')}."
        )
    if model:
        if to or run or site:
            others = ", ".join(map(spelt, ("run", "to", "site")))
            raise InputError(f"{spelt('model')} adds a file to its own folder. Leave out {others}.")
        model = model.expanduser()
        return Written(model, None, converting.add_to(model, backbone, check_on, say))
    if to is None:
        raise InputError(f"Give {spelt('to')} a new or empty folder for the model.")
    check_place(to := to.expanduser())
    store, graph = open_workspace(workspace), None
    if form == "onnx":  # First, so that a refusal leaves nothing behind.
        own = export_of(store, run, site)
        graph, run = converting.convert(own, backbone, check_on, say), own.manifest.run
    run = write_export(store, run, to, site)
    if graph:
        graph.write(to)
    if sites := erased_since(store.load(run)):
        note(
            f"Warning: this model still holds a patient who was erased at {', '.join(sites)}. "
            f"For one that does not: {command_line(store, 'erase', run)}"
        )
    return Written(to, run, graph)
