"""Work out which structure each value of a site's masks stands for, and read masks by that."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from fedsim.errors import InputError, first_few
from fedsim.protocol import SOLE_STRUCTURE
from fedsim.settings.sections import ImageSettings
from sites.cases.intensities import frame_index
from sites.cases.masks.files import read_drawing
from sites.cases.masks.segments import name_in, read_segments, segments_file
from sites.cases.masks.values import (
    BACKGROUND,
    BLACK,
    MOST_STRUCTURES,
    WHITES,
    Layout,
    MaskValues,
    code_of,
    codes_of,
    cut_at_half,
    spelt_value,
)
from sites.cases.opening import open_case
from sites.catalogue.case import Case
from sites.catalogue.spec import SiteSpec
from sites.catalogue.values.labels import class_name

_ON = frozenset(["1", *map(str, WHITES)])
"""What programs write for a mask's one structure."""


class Legend(BaseModel):
    """How one site's masks are read."""

    names: dict[str, str]
    """Each value's structure."""
    soft: bool = False
    """Masks are cut at half their brightness, and what is left has the value 255."""
    needs_image: bool = False
    """Some mask can be laid on its image's grid only with the image at hand."""
    version: Literal[1, 2] = 1
    """A run keeps the one that it began with. Under 1, masks are read as a viewer shows them."""

    def structures(self, mask: MaskValues) -> list[str]:
        values = mask.read_as(soft=self.soft).values
        return sorted({self.names[value] for value in values if value in self.names})


def make_legend(spec: SiteSpec, masks: Collection[MaskValues]) -> Legend:
    """From the site's `structures`; else one structure for each value, or for its only value."""
    soft, names = any(mask.soft for mask in masks), _given_names(spec)
    _check_alike(spec, masks, soft=soft)
    layouts = [mask.read_as(soft=soft) for mask in masks]
    held = {value for layout in layouts for value in layout.values}
    called = {v: names.get(v, class_name(n, spec.aliases)) for v in held if (n := name_in(v))}
    blank = _backgrounds(spec, layouts, {v: n for v, n in names.items() if name_in(v) is None})
    found = held - blank - {value for value, name in called.items() if name == BACKGROUND}
    called = {value: called[value] for value in sorted(found & called.keys())}
    names = {value: name for value, name in names.items() if name != BACKGROUND}
    # A segment that is called as its structure is need not be listed.
    listed = {class_name(name, spec.aliases) for name in spec.structures}
    names |= {value: name for value, name in called.items() if name in listed}
    if not found:
        raise InputError(
            f"Every mask at {spec.path} is empty: it holds nothing but the background, "
            f"{first_few(sorted(blank))}. Check the table's mask column, and any [structures]."
        )
    if names and (unknown := sorted(found - names.keys())):
        why = " Masks with blurred edges have that value, whatever their colour." if soft else ""
        raise InputError(
            f"The masks at {spec.path} hold values that stand for no structure: "
            f"{first_few(unknown)}.{why} Add them under [structures] in federation.toml, to a "
            f"structure or to {BACKGROUND}."
        )
    if not names and len(found) > MOST_STRUCTURES:
        raise InputError(
            f"The masks at {spec.path} hold {len(found)} values, and at most "
            f"{MOST_STRUCTURES} structures are learnt. Group them under [structures] in "
            "federation.toml."
        )
    if not names and called and (bare := sorted(found - called.keys())):
        raise InputError(
            f"The masks at {spec.path} hold named segments, {first_few(called)}, and also values "
            f"without a name: {first_few(bare)}. Say what each is under [structures] in "
            "federation.toml."
        )
    if gaps := sorted(f"{v} in {m.layout.file}" for m in masks for v in m.striped & found):
        raise InputError(
            f"Segments at {spec.path} are drawn on every few slices only: {first_few(gaps)}. Fill "
            f"the slices between, or add them to {BACKGROUND} under [structures] in "
            "federation.toml."
        )
    sole = len(found) == 1 or (found <= _ON and all(len(m.values & _ON) < 2 for m in layouts))
    return Legend(
        names=names
        or called
        or {value: SOLE_STRUCTURE if sole else value for value in sorted(found)},
        soft=soft,
        needs_image=any(mask.needs_image for mask in masks),
        version=2,
    )


def read_mask(
    root: Path, case: Case, legend: Legend, classes: list[str], settings: ImageSettings
) -> NDArray[np.uint8]:
    """At each pixel 1 + its structure's place in `classes`, or 0. The shape is the image's own."""
    if legend.version == 1:
        then = settings.model_copy(update={"version": 1, "use_file_window": False})
        shown = open_case(root, Case(case.mask, ""), then)
        frame = frame_index(shown.frames, settings)
        pixels = shown.pixels[..., None] if shown.is_volume else shown.pixels[frame]
        codes = 255 * (pixels.max(-1) >= 128) if legend.soft else codes_of(np.rint(pixels))
    else:
        image = open_case(root, case, settings) if legend.needs_image else None
        if image and (file := segments_file(root / case.mask)):
            shape = image.pixels.shape if image.is_volume else image.pixels.shape[1:3]
            segments = read_segments(file, root, case, settings, image)
            return _layered(segments, shape, legend, classes)
        pixels = read_drawing(root, case, settings, image).pixels
        codes = cut_at_half(pixels.max(-1)) if legend.soft else codes_of(pixels)
    labels = np.zeros(codes.shape, np.uint8)
    for value, name in legend.names.items():
        if name in classes and name_in(value) is None:
            labels[codes == code_of(value)] = 1 + classes.index(name)
    return labels


def _layered(
    segments: Iterable[tuple[str, NDArray[np.bool_]]],
    shape: tuple[int, ...],
    legend: Legend,
    classes: list[str],
) -> NDArray[np.uint8]:
    """Where structures overlap the smaller one shows, as a tumour does in its organ."""
    merged: dict[str, NDArray[np.bool_]] = {}
    for value, inside in segments:
        if name := legend.names.get(value):
            merged[name] = inside | merged.get(name, False)
    labels = np.zeros(shape, np.uint8)
    for name in sorted(merged, key=lambda name: (-np.count_nonzero(merged[name]), name)):
        labels[merged[name]] = 1 + classes.index(name) if name in classes else 0
    return labels


def _check_alike(spec: SiteSpec, masks: Collection[MaskValues], *, soft: bool) -> None:
    if soft and any(mask.cut.values == {BLACK} != mask.layout.values for mask in masks):
        raise InputError(
            f"{spec.path} mixes masks with blurred edges and masks with small values, such as 1. "
            "Save them all as PNG, with one value for each structure."
        )
    if soft and len({tone for mask in masks for tone in mask.tones}) > 1:
        raise InputError(
            f"The masks at {spec.path} hold several colours or greys, and some have blurred edges, "
            "so their structures cannot be told apart. Export them all as PNG, with one value for "
            "each structure, and resize them only by nearest neighbour."
        )
    examples = {mask.first_channel: mask.layout.file for mask in masks}
    if 0 in examples and 1 in examples:
        raise InputError(
            f"The channels of {spec.path / examples[0]} fill it, as if one were the background, "
            f"and those of {examples[1]} do not. Save each mask as one volume, with a value for "
            "each structure."
        )


def _given_names(spec: SiteSpec) -> dict[str, str]:
    names: dict[str, str] = {}
    for given, values in spec.structures.items():
        name = class_name(given, spec.aliases)
        for value in map(spelt_value, values):
            if names.setdefault(value, name) != name:
                raise InputError(
                    f"federation.toml gives the mask value {value} to both '{names[value]}' and "
                    f"'{name}'. Keep it for one."
                )
    return names


def _backgrounds(spec: SiteSpec, masks: Collection[Layout], names: Mapping[str, str]) -> set[str]:
    """The values that the site `names` so, black, or what surrounds. Raises where in doubt."""
    found = {value for value, name in names.items() if name == BACKGROUND}
    if BLACK in found:
        return found
    held = Counter(value for mask in masks for value in mask.values)
    around = Counter(mask.outer for mask in masks)
    surrounding = {value for value in held if value != BLACK and 2 * around[value] > held[value]}
    if names.keys() - found:  # A stray value is then refused as standing for no structure.
        surrounding = {v for v in surrounding if v in names or 2 * around[v] > len(masks)}
    black_inside = any(BLACK in mask.values for mask in masks if mask.outer in surrounding)
    for value in sorted(surrounding - found):
        # Black on white may be a lesion, or a hole in a structure that fills the image.
        if (
            value in names
            or 2 * around[value] <= len(masks)
            or (black_inside and BLACK not in names)
        ):
            raise InputError(
                f"The background of the masks at {spec.path} is in doubt: {value} fills the edge "
                f"of {first_few((mask.file for mask in masks if mask.outer == value), 3)}. "
                f"{_how_to_name(spec, value)}, or {BACKGROUND} = 0 if {value} is a structure."
            )
    if not (BLACK in names or black_inside or (found and held.keys() - found == {BLACK})):
        found.add(BLACK)
    found |= surrounding
    if not found & held.keys() and (BLACK in names or not names):
        commonest = Counter(v for mask in masks for v in sorted(mask.corners)).most_common(1)[0][0]
        raise InputError(
            f"The masks at {spec.path} hold {first_few(sorted(held))}, and none of these is "
            f"clearly the background. {_how_to_name(spec, commonest)}."
        )
    if inverted := [mask.file for mask in masks if _is_inverted(mask, found)]:
        advice = f" If they are right: {_how_to_name(spec, BLACK)}." if BLACK in found else ""
        raise InputError(
            f"Masks at {spec.path} look inverted, with a structure where the background should "
            f"be: {first_few(inverted)}. Save all with the same background.{advice}"
        )
    return found


def _is_inverted(mask: Layout, background: set[str]) -> bool:
    if mask.outer is None or mask.corners & background:
        return False
    return bool(mask.values & background) or mask.values == {BLACK}


def _how_to_name(spec: SiteSpec, value: str) -> str:
    written = f'"{value}"' if value.startswith("#") else value
    return (
        f'Name the background under [sites."{spec.name}".structures] in federation.toml, or '
        f"[site.structures] in a node's site.toml, as in {BACKGROUND} = {written}"
    )
