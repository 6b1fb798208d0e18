"""fedsim from Python."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from server.planning.options import Options
from server.progress import Listener
from server.reporting.reports import build_report
from server.runs.launch import Launcher
from server.store import Workspace
from server.terminal.progress import ProgressDisplay

if TYPE_CHECKING:
    from sites.inference.trained import TrainedModel

_File = str | PathLike[str]
_Path = _File | None


def simulate(
    data: _Path = None,
    *,
    demo: str | None = None,
    schedule: str | None = None,
    method: str | None = None,
    task: str | None = None,
    preset: str | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    config: _Path = None,
    device: str = "auto",
    workspace: _Path = None,
    cache: _Path = None,
    resume: bool | str = False,
    progress: bool = False,
) -> dict[str, Any]:
    """Do what `fedsim run --json` does, and return the report.

    The arguments are that command's options. `settings` stands for `--set`, as in
    `{"train.epochs": 2}`; `resume` is True for the latest run, or a run's id; `progress` shows
    the progress bar on stderr.

    Raises `fedsim.errors.InputError` for bad input and `fedsim.errors.RunError` if the run fails.
    """
    options = Options.gather(
        data=_path(data),
        demo=demo,
        preset=preset,
        config=_path(config),
        flags={"schedule": schedule, "method": method, "task": task, "seed": seed},
        settings=settings or {},
        cache=_path(cache),
    )
    store, stopped = Workspace(_path(workspace)), resume if isinstance(resume, str) else None
    with ProgressDisplay(store) if progress else nullcontext(Listener()) as listener:
        launcher = Launcher(store, device, listener)
        run_id = launcher.resume(stopped, options) if resume else launcher.start(options)
    return build_report(store, run_id)


class Model:
    """What `load_model` returns. Several threads may use one at once."""

    def __init__(self, trained: "TrainedModel") -> None:
        self._trained = trained

    @property
    def classes(self) -> list[str]:
        """In segmentation the structures, whose values in a mask count from 1 in this order."""
        return list(self._trained.manifest.classes)

    def predict(
        self,
        files: _File | Iterable[_File],
        *,
        masks: _Path = None,
        attention: _Path = None,
        series: str | Iterable[str] = (),
    ) -> list[dict[str, Any]]:
        """Do what `fedsim predict --json` does, for one file or folder or for several.

        `masks` and `attention` are folders to write into. `series` names the DICOM series to read,
        in place of the model's own rule. The row of an image that gets no answer has the reason
        as its `error`.
        """
        from sites.inference.inputs import find_inputs
        from sites.inference.predict.rows import predicted_rows

        named = [files] if isinstance(files, str | PathLike) else files
        paths = [Path(file).expanduser() for file in named]
        wanted = [series] if isinstance(series, str) else list(series)
        inputs = find_inputs(paths, self._trained.manifest, wanted)
        for note in inputs.notes:
            logging.getLogger("sites").warning("%s", note)
        return list(predicted_rows(self._trained, inputs.found, _path(masks), _path(attention)))


def load_model(
    folder: _File,
    *,
    backbone: _Path = None,
    device: str = "auto",
    ct_window: bool | None = None,
    site: str | None = None,
    prevalence: Mapping[str, float] | None = None,
    threshold: float | None = None,
) -> Model:
    """Open the folder that `fedsim export` wrote.

    `backbone` is a folder with the backbone's weights, if they are not where the run had them.
    `ct_window` says whether a model that does not record it learnt from CT in DICOM files.

    The probabilities are weighted by the mix of classes at the model's `site` of this name, or by
    `prevalence`, which gives each class's share or count. `threshold` is the probability from which
    a case is `positive`, in place of the run's own.

    Raises `fedsim.errors.InputError` for a damaged folder, a newer format or another backbone.
    """
    from sites.inference.trained import TrainedModel

    where = Path(folder), _path(backbone), device
    return Model(TrainedModel.open(*where, ct_window, site, prevalence, threshold))


def _path(value: _Path) -> Path | None:
    return None if value is None else Path(value).expanduser()
