"""The functions that use an exported model."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeAlias

from fedsim.api.arguments import File, Json, listed, maybe_path, method_name, to_path
from fedsim.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray
    from pandas import DataFrame
    from PIL.Image import Image

    from fedsim.extend import Method
    from sites.inference.inputs import Input
    from sites.inference.predict.given import Given
    from sites.inference.trained import TrainedModel

_Image: TypeAlias = "File | NDArray[Any] | Image"
Images: TypeAlias = "_Image | Iterable[_Image]"
Ids: TypeAlias = str | int | Iterable[str | int | None]
Texts: TypeAlias = str | Iterable[str]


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
        files: "Images | DataFrame",
        *,
        regions: "Images | None" = None,
        case_ids: Ids | None = None,
        masks: File | bool | None = None,
        attention: File | None = None,
        series: Texts = (),
        spacing: Sequence[float] | None = None,
        axes: str | None = None,
        affine: "ArrayLike | None" = None,
    ) -> list[Json]:
        """The rows of `fedsim predict --json`, for a file, folder, array or PIL image, or several.

        An array is rows x columns, or rows x columns x 3 for RGB, with the values that a file
        would hold. A volume also needs the `spacing` along its axes in millimetres and where these
        `axes` run to, such as "RAS"; or else its NIfTI `affine`.

        A model that crops takes `regions`, with a mask or a box for each image, and one that joins
        a case's images takes `case_ids`. Or give a pandas table as `files`, with these as columns.

        `masks` and `attention` are folders to write into. With `masks=True`, and by default for
        images in memory, each row's `mask` is an array instead. `series` names the DICOM series to
        read, in place of the model's own rule. The row of an image that gets no answer has the
        reason as its `error`.
        """
        from sites.inference.predict.arrays import Placement, gives_masks, read_mask
        from sites.inference.predict.rows import predicted_rows

        trained, place = self._trained, Placement(spacing, axes, affine)
        given = self._given(files, regions, case_ids)._replace(place=place)
        if masks is None:
            masks = gives_masks(trained, given.images)
        with _scratch(masks is True) as own:
            into = (Path(own) if masks else None) if isinstance(masks, bool) else to_path(masks)
            rows = self._rows(
                lambda inputs: predicted_rows(trained, inputs, into, maybe_path(attention)),
                *(given, series),
            )
            for row in (row for row in rows if masks is True and "mask" in row):
                row["mask"] = read_mask(Path(row["mask"]))
                row.pop("seg", None)
        return rows

    def zero_shot(
        self,
        files: "Images | DataFrame",
        prompts: Iterable[str],
        *,
        regions: "Images | None" = None,
        case_ids: Ids | None = None,
        clip: File | None = None,
        series: Texts = (),
    ) -> list[Json]:
        """Classify images by two or more text `prompts`, through CLIP, as `fedsim zero-shot` does.

        `clip` is CLIP's folder or checkpoint, if it is not where the run had it.
        """
        from sites.inference.predict.rows import zero_shot_rows

        return self._rows(
            lambda inputs: zero_shot_rows(self._trained, inputs, listed(prompts), maybe_path(clip)),
            *(self._given(files, regions, case_ids), series),
        )

    def _given(self, files: Any, regions: Any, case_ids: Any) -> "Given":
        from sites.inference.predict.arrays import is_image
        from sites.inference.predict.given import Given

        if hasattr(files, "itertuples"):
            from sites.importers.frames.asked import asked_in

            if regions is not None or case_ids is not None:
                raise InputError(
                    "A table has these as its columns. Leave out regions and case_ids."
                )
            settings = self._trained.settings
            return Given(*asked_in(files, settings.region.by, by_case=settings.by_case))

        def each_of(values: Any) -> list[Any] | None:
            return None if values is None else [values] if is_image(values) else listed(values)

        for each in (images := each_of(files) or []):
            if not (isinstance(each, str | os.PathLike) or is_image(each)):
                raise InputError(
                    f"A {type(each).__name__} is no image. Give paths, NumPy arrays or PIL images."
                )
        return Given(images, each_of(regions), each_of(case_ids))

    def _rows(
        self, answer: Callable[[list["Input"]], Iterator[Json]], given: "Given", series: Texts
    ) -> list[Json]:
        """Images in memory are files for as long as this takes, and for this user alone."""
        from sites.inference.predict.given import given_inputs

        with _scratch(given.in_memory) as own:
            inputs = given_inputs(self._trained, given, listed(series), Path(own))
            for text in inputs.notes:
                logging.getLogger("sites").warning("%s", text)
            rows = list(answer(inputs.found))
        return [_without_scratch(row, own) for row in rows] if own else rows


def _scratch(needed: bool) -> AbstractContextManager[str]:
    return TemporaryDirectory() if needed else nullcontext("")


def _without_scratch(row: Json, folder: str) -> Json:
    """What was in memory goes by its number."""
    saved = re.compile(rf"(?:{re.escape(folder + os.sep)}|^)((?:image|mask) \d+)\.(?:png|tif|nii)")

    def plain(value: Any) -> Any:
        return (
            [*map(plain, value)] if isinstance(value, list) else value and saved.sub(r"\1", value)
        )

    return row | {key: plain(row[key]) for key in ("file", "files", "notes", "error") if key in row}


def load_model(
    folder: File,
    *,
    backbone: File | None = None,
    device: str = "auto",
    ct_window: bool | None = None,
    site: str | None = None,
    prevalence: Mapping[str, float] | None = None,
    threshold: float | None = None,
    method: "type[Method[Any]] | None" = None,
) -> Model:
    """Open the folder that `fedsim export` wrote.

    `backbone` is a folder with the backbone's weights, if they are not where the run had them.
    `ct_window` says whether a model that does not record it learnt from CT in DICOM files.
    `method` is the class from a notebook's cell that trained it, if that was on another machine.

    The probabilities are weighted by the mix of classes at the model's `site` of this name, or by
    `prevalence`, which gives each class's share or count. `threshold` is the probability from which
    a case is `positive`, in place of the run's own.

    Raises `fedsim.errors.InputError` for a damaged folder, a newer format or another backbone.
    """
    from sites.inference.trained import TrainedModel

    if method is not None:
        method_name(method)  # It is saved, and so found.
    where = Path(folder), maybe_path(backbone), device
    return Model(TrainedModel.open(*where, ct_window, site, prevalence, threshold))


def predict(
    folder: File,
    files: "Images | DataFrame",
    *,
    regions: "Images | None" = None,
    case_ids: Ids | None = None,
    masks: File | bool | None = None,
    attention: File | None = None,
    site: str | None = None,
    prevalence: Mapping[str, float] | None = None,
    threshold: float | None = None,
    series: Texts = (),
    spacing: Sequence[float] | None = None,
    axes: str | None = None,
    affine: "ArrayLike | None" = None,
    ct_window: bool | None = None,
    backbone: File | None = None,
    device: str = "auto",
) -> list[Json]:
    """Classify or segment images with the exported model in `folder`.

    It is `load_model` and then `Model.predict`, which explain the arguments. For many calls, load
    the model once.
    """
    model = load_model(
        folder,
        backbone=backbone,
        device=device,
        ct_window=ct_window,
        site=site,
        prevalence=prevalence,
        threshold=threshold,
    )
    return model.predict(
        files,
        regions=regions,
        case_ids=case_ids,
        masks=masks,
        attention=attention,
        series=series,
        spacing=spacing,
        axes=axes,
        affine=affine,
    )


def zero_shot(
    folder: File,
    files: "Images | DataFrame",
    prompts: Iterable[str],
    *,
    regions: "Images | None" = None,
    case_ids: Ids | None = None,
    clip: File | None = None,
    series: Texts = (),
    ct_window: bool | None = None,
    backbone: File | None = None,
    device: str = "auto",
) -> list[Json]:
    """Classify images by text prompts: `load_model`, and then `Model.zero_shot`."""
    model = load_model(folder, backbone=backbone, device=device, ct_window=ct_window)
    return model.zero_shot(
        files, prompts, regions=regions, case_ids=case_ids, clip=clip, series=series
    )


def evaluate(
    folder: File,
    data: File,
    *,
    to: File | None = None,
    positive: Texts = (),
    negative: Texts = (),
    site: str | None = None,
    prevalence: Mapping[str, float] | None = None,
    subgroups: Texts = (),
    sensitivity: float | None = None,
    against: File | None = None,
    case_scores: File | None = None,
    skip_bad_files: bool = False,
    series: str | None = None,
    ct_window: bool | None = None,
    cache: File | None = None,
    backbone: File | None = None,
    device: str = "auto",
) -> Json:
    """Score the exported model in `folder` on your own labelled `data`. Nothing is sent.

    `to` is an HTML page to write, and `case_scores` a new CSV file that names files and patients.
    `positive` and `negative` are classes that the model lacks. `against` is another model, to
    compare it with on the same cases. `sensitivity` chooses your own screening threshold.
    """
    from sites.inference.evaluate import case_scores as table
    from sites.inference.evaluate import evaluation, page
    from sites.inference.evaluate.own_data import Choices
    from sites.inference.trained import TrainedModel

    if to is not None:
        page.check_place(to_path(to))
    if case_scores is not None:
        table.check_place(to_path(case_scores))
    loading = maybe_path(backbone), device, ct_window
    model = TrainedModel.open(Path(folder), *loading, site, prevalence)
    other = None if against is None else model.beside(Path(against), *loading)
    declared, reading = (listed(positive), listed(negative)), (skip_bad_files, series)
    choices = Choices(*declared, *reading, maybe_path(cache), listed(subgroups), sensitivity)
    result, sites = evaluation.evaluate(model, to_path(data), choices, iter, other)
    if to is not None:
        page.write_page(to_path(to), result)
    if case_scores is not None:
        table.write_case_scores(to_path(case_scores), sites, [*result["pooled"]["subgroups"]])
    return result


def monitor(
    folder: File,
    data: File,
    *,
    site: str | None = None,
    skip_bad_files: bool = False,
    series: str | None = None,
    ct_window: bool | None = None,
    cache: File | None = None,
    workspace: File | None = None,
    backbone: File | None = None,
    device: str = "auto",
) -> Json:
    """Say by month whether one hospital's new images, in `data`, still suit an exported model.

    `site` is its name, if the model learnt from it. The result is kept with the model's run in
    `workspace`, for the dashboard. Nothing is sent.
    """
    from server.reporting.monitoring import store_watch, workspace_for
    from sites.inference.evaluate.own_data import Choices
    from sites.inference.monitor.watching import watch
    from sites.inference.trained import TrainedModel

    model = TrainedModel.open(Path(folder), maybe_path(backbone), device, ct_window)
    store = workspace_for(model.manifest, maybe_path(workspace))
    choices = Choices(skip_bad_files=skip_bad_files, series=series, cache=maybe_path(cache))
    result = watch(model, to_path(data), site, choices, iter)
    if store:
        store_watch(store, result)
    return result


def finish(
    folder: File,
    data: File,
    to: File,
    *,
    site: str | None = None,
    cache: File | None = None,
    backbone: File | None = None,
    device: str | None = None,
) -> Json:
    """Finish a private model on your hospital's exact `data`, and write it to the folder `to`.

    Nothing is sent or spent. The finished model has no privacy guarantee, and must stay with you.
    """
    from fedsim.hosting.console import note
    from fedsim.io.export import Export, check_place
    from sites.inference.finish import finishing
    from sites.inference.finish.hospital import Place
    from sites.inference.finish.summary import finished_card

    check_place(to := to_path(to))
    place = Place(to_path(data), site, maybe_path(cache), maybe_path(backbone), device)
    own, result, _ = finishing.finish(Export.read(to_path(folder)), place, lambda _step: None)
    own.write(to, finished_card(own.manifest, result))
    note(f"The finished model is in {to}. {own.manifest.warning}")
    return result
