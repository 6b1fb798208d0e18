"""Images with the regions and cases that a program gives, in place of a table beside them."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from fedsim.errors import InputError
from sites.catalogue.case import Case, Crop
from sites.catalogue.tables.columns import BOX
from sites.catalogue.values.boxes import BOX_FORM, parse_box
from sites.catalogue.values.labels import is_blank, plain_number
from sites.catalogue.values.patient_ids import patient_key
from sites.inference.inputs import Inputs, find_inputs
from sites.inference.predict.arrays import Placement, is_image, save, save_mask
from sites.inference.trained import TrainedModel


class Given(NamedTuple):
    """Each list has an entry for each image."""

    images: Sequence[Any]
    """Paths, or pixels."""
    regions: Sequence[Any] | None = None
    case_ids: Sequence[Any] | None = None
    sites: Sequence[str] | None = None
    """Each numbers its own cases."""
    place: Placement = Placement()

    @property
    def in_memory(self) -> bool:
        return any(map(is_image, (*self.images, *(self.regions or ()))))


def given_inputs(model: TrainedModel, given: Given, series: Sequence[str], scratch: Path) -> Inputs:
    """What is in memory is saved in `scratch`."""
    _check(model, given)
    manifest = model.manifest
    paths = [
        save(image, scratch / f"image {number}", given.place, as_volume=manifest.is_volume)
        if is_image(image)
        else Path(image).expanduser()
        for number, image in enumerate(given.images)
    ]
    if not paths or (given.regions is None and given.case_ids is None):
        return find_inputs(paths, manifest, series)
    settings = manifest.settings | {"region": {}, "by_case": False}  # So that no table is read.
    inputs, plain = Inputs(), manifest.model_copy(update={"settings": settings})
    for number, path in enumerate(paths):
        own = find_inputs([path], plain, series)
        case_id = plain_number(_text(given.case_ids[number])) if given.case_ids else ""
        joins = (given.sites[number] if given.sites else "", patient_key(case_id)) * bool(case_id)
        region = _region(model, given, number, scratch)
        for each in own.found:
            case = replace(each.case, mask=region.mask, crop=region.crop, case_id=case_id)
            inputs.found.append(each._replace(case=case, joins=joins))
        inputs.notes += own.notes
    return inputs


def _check(model: TrainedModel, given: Given) -> None:
    kind, by_case, count = model.settings.region.by, model.settings.by_case, len(given.images)
    has_pixels = any(map(is_image, given.images))
    if not has_pixels and any(each is not None for each in given.place):
        raise InputError("A file says how it lies. Leave out spacing, axes and affine.")
    for name, values, is_read, why in (
        ("regions", given.regions, kind, f"reads only the region within a {kind}"),
        ("case_ids", given.case_ids, by_case, "gives one answer for the images of a case"),
    ):
        if values is not None and not is_read:
            raise InputError(f"This model was trained without {name}. Leave them out.")
        if values is not None and len(values) != count:
            raise InputError(f"There are {count} images and {len(values)} {name}. Give one each.")
        # Otherwise a table beside the files may say it.
        if values is None and is_read and (has_pixels or given.regions or given.case_ids):
            raise InputError(f"This model {why}. Give {name}, with one for each image.")


def _region(model: TrainedModel, given: Given, number: int, scratch: Path) -> Case:
    """With only the mask and the crop."""
    if not given.regions:
        return Case("", "")
    region = given.regions[number]
    if model.settings.region.by == BOX:
        if is_image(region):
            raise InputError(f"This model crops to a box. Give each region as '{BOX_FORM}'.")
        try:
            return Case("", "", crop=Crop(box=parse_box(text) if (text := _text(region)) else ()))
        except ValueError as error:
            raise InputError(f"The region of image {number}: {error}") from None
    if is_image(region):
        if model.manifest.is_volume and not is_image(given.images[number]):
            raise InputError("Give a volume and its mask both as files, or both as arrays.")
        stem = scratch / f"mask {number}"
        region = save_mask(region, stem, given.place, as_volume=model.manifest.is_volume)
    elif not isinstance(region, str | PathLike) and _text(region):
        raise InputError("This model crops to a mask. Give each region as its file or its array.")
    mask = _text(region)
    return Case("", "", mask=mask and str(Path(mask).expanduser()), crop=Crop())


def _text(cell: object) -> str:
    return "" if cell is None or is_blank(text := str(cell).strip()) else text
