"""What an ONNX file says of itself: enough to go from an image file to an answer without fedsim.

The steps put `sites.cases.intensities` and `sites.features.preprocessing` into words.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from fedsim.io.export import Export
from fedsim.settings.sections import ImageSettings, RegionSettings, Settings, VolumeSettings
from fedsim.tasks.findings.counting import REPORTED_FROM
from sites.inference.trained import TrainedModel

_CENTRED = (
    "Along each axis, int((new - old) / 2) are added before the first value, rounded towards 0; "
    "a negative number cuts them off."
)
_OTHER_OUTPUTS = {
    "site_weights": "[batch, sites]: how like each of the 'sites' the image looks.",
    "unfamiliar": "[batch]: true where the image resembles no site's. Do not rely on that answer.",
}


def input_shape(export: Export) -> tuple[int, ...]:
    """Of one case."""
    side, voxels = export.settings.image.size, export.settings.volume.size
    return (1, *reversed(voxels)) if export.manifest.is_volume else (3, side, side)


def described(model: TrainedModel, outputs: Sequence[str]) -> dict[str, Any]:
    """Each value is stored as JSON."""
    own, settings = model.manifest, model.settings
    steps = _volume_steps(settings) if own.is_volume else _picture_steps(settings)
    meanings = {"probabilities": _probabilities(model)} | _OTHER_OUTPUTS
    screening = {"classes": list(settings.positive), "threshold": model.threshold}
    return {
        "warning": " ".join(filter(None, ["For research, not for diagnosis.", own.warning])),
        "run": own.run,
        "task": settings.task,
        "classes": own.classes,
        "grades": [*settings.grades] or None,
        "sites": own.sites,
        "modalities": own.files.modalities if own.files else [],
        "preprocessing": own.preprocessing,
        "steps": [*steps],
        "by_case": _joining(model) if settings.by_case else None,
        "outputs": {name: meanings[name] for name in outputs},
        "screening": None if model.threshold is None else screening,
        "prevalence": own.prevalence,
        "leanings": own.leanings,
        "privacy": own.privacy,
    }


def _probabilities(model: TrainedModel) -> str:
    if model.task.has_findings:
        return (
            "[batch, classes]: each of the 'classes' by itself, as among cases of which half have "
            f"it. It is reported from {REPORTED_FROM}."
        )
    if not model.task.has_masks:
        return "[batch, classes], in the order of 'classes', and not weighted by prevalence."
    return (
        "[batch, 1 + classes, ...], over the input: the background, and then the 'classes'. For "
        "the image's mask, undo any turning of the axes, resize each channel to the size before "
        "resizing (linear, align_corners=False, no antialiasing), undo any padding or cropping "
        "(what was cut off is background), and take the highest channel at each place."
    )


def _picture_steps(settings: Settings) -> Iterator[str]:
    image = settings.image
    yield (
        "Read the picture as it is displayed: apply EXIF rotation and any palette, and make what "
        "is transparent black. In DICOM apply the rescale slope and intercept, and invert "
        "MONOCHROME1 after the next steps have scaled it."
    )
    yield {
        "middle": "Of a cine loop, give each frame that is not blank as an image of its own.",
        "mean": "Of a cine loop, take the mean of all frames.",
    }.get(image.frame, f"Of a cine loop, take the {image.frame} frame.")
    if image.use_file_window:
        yield "If a DICOM file has a window or VOI table, it sets black and white. Otherwise:"
    yield (
        "Black and white are 0 and 255 for a picture in colour or in 8 bits. "
        f"{_window(image)}They are 0 and 255 for any other picture that has only whole numbers "
        f"from 0 to 255. {_percentiles(image)}"
    )
    yield _SCALE
    yield from _cropping(settings.region)
    if image.fit == "crop":
        yield f"Cut out the square of its shorter side. {_CENTRED}"
    if image.fit == "pad":
        yield f"Pad it with 0 to the square of its longer side. {_CENTRED}"
    yield (
        f"Resize each channel to {image.size} x {image.size} by bicubic interpolation with "
        "antialiasing, as Pillow's BICUBIC does in mode F. Do not round to 8 bits. Clip to 0 to 1."
    )
    yield (
        "Give float32 [batch, 3, rows, columns] in RGB order, with grey repeated in all three. "
        "Do not normalise it: the graph does."
    )


def _volume_steps(settings: Settings) -> Iterator[str]:
    yield (
        "Read the voxels with their rescale slope and intercept. Flip and swap the axes to the "
        "nearest RAS order x, y, z, as nibabel.as_closest_canonical does."
    )
    if settings.image.volume is not None:
        yield f"Of 4D data take volume {settings.image.volume}, counted from 0."
    window = _window(settings.image)
    only = "A volume that is stored in 8 bits never counts as CT. " * bool(window)
    yield f"Find black and white. {window}{only}{_percentiles(settings.image)}"
    yield _SCALE
    yield from _cropping(settings.region)
    yield from _fitting(settings.volume)
    yield (
        "Turn it into axial slices, by voxels.transpose(2, 1, 0)[:, ::-1, ::-1], and give float32 "
        "[batch, 1, slices, rows, columns]. Do not normalise it: the graph does."
    )


def _cropping(region: RegionSettings) -> Iterator[str]:
    if region.by:
        yield (
            f"Crop it to the smallest box around its {region.by}, widened on every side by "
            f"round({region.margin:g} * its longest side / spacing) pixels, as far as the image "
            "goes. Lengths are in millimetres, or in pixels where the file gives no spacing."
        )


def _joining(model: TrainedModel) -> str:
    way = "log odds" if model.task.has_findings else "logarithms"
    back = "the logistic function" if model.task.has_findings else "a softmax"
    return (
        "Give each of a case's images by itself. For the case's answer, hold their probabilities "
        f"within 1e-7 of 0 and 1, take the mean of their {way}, and apply {back}."
    )


def _fitting(volume: VolumeSettings) -> Iterator[str]:
    if volume.field:
        yield (
            f"Crop it, or pad it with 0, to round({list(volume.field)} mm / spacing) voxels along "
            f"x, y and z. {_CENTRED}"
        )
    yield (
        f"Resize it to {list(volume.size)} voxels along x, y and z. Where an axis shrinks from n "
        "to m, voxel i is the mean of those from floor(i n / m) to before ceil((i + 1) n / m). "
        "Where it grows, voxel i is interpolated linearly at (i + 0.5) n / m - 0.5, held within "
        "the first and the last."
    )


_SCALE = "Take (value - black) / (white - black), and clip it to 0 to 1. Padding becomes 0."


def _window(image: ImageSettings) -> str:
    stated = (image.modality or "").upper()
    if stated not in ("", "CT"):
        return ""
    centre, width = image.window or (40, 400)
    which = "DICOM that says it is CT"
    if stated or image.window:
        which = "CT, as which a file counts unless it names another modality,"
    return (
        f"For {which} they are {centre - width / 2:g} and {centre + width / 2:g} Hounsfield units. "
    )


def _percentiles(image: ImageSettings) -> str:
    low, high = image.percentiles
    return (
        f"Unless said before, they are the scan's own percentiles {low:g} and {high:g}, as "
        "numpy.percentile gives them, or its least and greatest value if those two are equal. "
        "Padding is left out of them: DICOM's padding value, NaN, infinity and -32768."
    )
