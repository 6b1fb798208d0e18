"""From stored DICOM values to what a viewer shows: rescale, then window, then invert."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sites.imaging.dicom.files import frame_attributes, number, numbers, text
from sites.imaging.guard import load

if TYPE_CHECKING:
    from pydicom import Dataset

WHITE = 255.0
"""Colours and windowed values run from 0 to this."""


def rescale(stored: NDArray[Any], dataset: "Dataset", index: int) -> NDArray[np.float32]:
    """Frame `index` in the modality's units, such as Hounsfield's."""
    attributes = frame_attributes(dataset, index, "PixelValueTransformationSequence")
    if tables := attributes.get("ModalityLUTSequence"):
        return _look_up(stored, *_table(dataset, tables[0], "LUT"))
    slope = number(attributes, "RescaleSlope") or 1.0
    intercept = number(attributes, "RescaleIntercept")
    if (slope, intercept) == (1, 0):
        return stored.astype(np.float32)
    values = stored.astype(np.float64)
    values *= slope
    values += intercept
    return values.astype(np.float32)


def padding(stored: NDArray[Any], dataset: "Dataset") -> NDArray[np.bool_] | None:
    """Where the stored values are declared to be no image data (PS3.3 C.7.5.1.1.2)."""
    ends = []
    for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit"):
        value = dataset.get(keyword)
        if isinstance(value, bytes):
            value = int.from_bytes(value, "big" if _is_big_endian(dataset) else "little")
        if isinstance(value, int):
            # Writers mix up the signed and the unsigned form of this attribute.
            ends.append(np.array(value).astype(stored.dtype))
    return (min(ends) <= stored) & (stored <= max(ends)) if ends else None


def is_8_bit(dataset: "Dataset") -> bool:
    every_byte = np.arange(2**8)
    return (
        (dataset.get("BitsStored") or dataset.BitsAllocated) <= 8
        and not dataset.get("PixelRepresentation")
        and np.array_equal(rescale(every_byte, dataset, 0), every_byte)
    )


def own_window(dataset: "Dataset", index: int) -> tuple[float, float] | None:
    """The first centre and width of frame `index`."""
    attributes = frame_attributes(dataset, index, "FrameVOILUTSequence")
    centres, widths = numbers(attributes, "WindowCenter"), numbers(attributes, "WindowWidth")
    return (centres[0], widths[0]) if centres and widths and widths[0] > 0 else None


def has_window(dataset: "Dataset", index: int) -> bool:
    table = _voi_lut(frame_attributes(dataset, index, "FrameVOILUTSequence"))
    return table is not None or own_window(dataset, index) is not None


def window(values: NDArray[np.float32], dataset: "Dataset", index: int) -> NDArray[np.float32]:
    """Rescaled frame `index` through its first VOI LUT, or else its first window."""
    load("highdicom")
    from highdicom.pixels import apply_voi_window

    attributes = frame_attributes(dataset, index, "FrameVOILUTSequence")
    if (lut := _voi_lut(attributes)) is not None:
        table, first = _table(dataset, lut, "LUT")
        # With unsigned pixels, a table that starts below zero is parsed as starting near 65536.
        if first + len(table) > 2**16 or first > max(0, values.max()) + 2**15:
            first -= 2**16
        # The entries give the depth, because descriptors often declare 16 bits for 12.
        full = (1 << max(8, int(table.max()).bit_length())) - 1
        return _look_up(values, table * (WHITE / full), first)
    centre, width = number(attributes, "WindowCenter"), number(attributes, "WindowWidth")
    function = text(attributes, "VOILUTFunction").upper()
    if function not in ("LINEAR_EXACT", "SIGMOID"):
        # The plain formula divides by the width less one.
        function = "LINEAR" if width > 1 else "LINEAR_EXACT"
    return apply_voi_window(values, centre, width, function, (0.0, WHITE), np.float32)


def is_inverted(dataset: "Dataset") -> bool:
    """Radiographs often say it in both ways, which still means one inversion."""
    return (
        text(dataset, "PhotometricInterpretation") == "MONOCHROME1"
        or text(dataset, "PresentationLUTShape") == "INVERSE"
    )


def colours(stored: NDArray[Any], dataset: "Dataset") -> NDArray[np.float32]:
    """RGB or palette frames as ... x 3, from 0 to `WHITE`."""
    if stored.shape[-1] == 3:
        gain = np.float32(WHITE / (2**dataset.BitsStored - 1))
        return np.asarray(np.multiply(stored, gain, dtype=np.float32))
    if "RedPaletteColorLookupTableData" in dataset:
        tables = [
            _table(dataset, dataset, f"{colour}PaletteColorLookupTable")
            for colour in ("Red", "Green", "Blue")
        ]
        palette, first = np.stack([table for table, _ in tables], axis=1), tables[0][1]
    else:
        from pydicom.pixels.processing import apply_color_lut

        count, first, _ = dataset.RedPaletteColorLookupTableDescriptor
        palette = apply_color_lut(first + np.arange(count or 2**16), dataset)[:, :3]
    # Some scanners declare 16 bits and fill 8.
    full = 255 if palette.max() <= 255 else 2**16 - 1
    return _look_up(stored[..., 0], palette * (WHITE / full), first)


def bits_in_use(brightest: float) -> int:
    """Cameras fill 10 to 14 of a colour's 16 bits without saying so, so the values decide."""
    return next((bits for bits in (8, 10, 12, 14, 16) if brightest < 2**bits), 32)


def _is_big_endian(dataset: "Dataset") -> bool:
    return dataset.original_encoding[1] is False


def _voi_lut(attributes: "Dataset") -> "Dataset | None":
    tables = attributes.get("VOILUTSequence") or []
    return next((table for table in tables if table.get("LUTData")), None)


def _table(dataset: "Dataset", holder: "Dataset", name: str) -> tuple[NDArray[Any], int]:
    """A lookup table's entries, and the value that maps to the first."""
    count, first, _ = holder[f"{name}Descriptor"].value
    count = count % 2**16 or 2**16
    entries = holder[f"{name}Data"].value
    if isinstance(entries, bytes):
        word = ">u2" if _is_big_endian(dataset) else "<u2"
        entries = np.frombuffer(entries, word if len(entries) >= 2 * count else "u1")
    return np.array(entries, ndmin=1)[:count], int(first)


def _look_up(values: NDArray[Any], table: NDArray[Any], first: int) -> NDArray[np.float32]:
    load("highdicom")
    from highdicom.pixels import apply_lut

    whole = np.rint(values) if values.dtype.kind == "f" else values
    return apply_lut(whole.astype(np.int32), table.astype(np.float32), first)
