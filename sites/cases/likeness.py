"""Know a picture again after it was saved in another format, quality or size.

A sketch sums up where a picture is brighter or darker than just around, on a fine and a coarse
grid. Saving as JPEG leaves the cosine of two sketches near 1.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import uniform_filter

from sites.imaging import Scan

_GRIDS, _SLICES = (32, 16), 3
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
"""JPEG keeps this mixture of the colours best."""
_TILES, _NUMBERS = 4, 32
"""Along each side of a picture, and for each of them in its sketch."""
_WIDTH = _TILES**2 * _NUMBERS
_FULL_DETAIL = 0.003
"""The share of the picture's range beyond which an edge counts no more, so that none prevails."""
_ALIKE = 0.8
_CROWD, _CLEAR = 10, 0.5
"""A copy is nearer than `_CLEAR` times the way to the `_CROWD`th neighbour. That matters where all
pictures look alike, such as brains that were registered to one atlas."""
_TONE_GAP, _TILE_GAP, _UNUSUAL, _FAINT = 1, 0.35, 6, 0.3
"""Compression costs all tiles a little. Two scans on one scanner's screen differ in just a few."""
_BLOCK, _SUSPECTS_AT_ONCE = 1024, 128


class Picture(NamedTuple):
    """No part can be turned back into the image."""

    pixels: str
    """A hash of the decoded values."""
    sketch: str = ""
    """Empty for a picture without detail."""
    tones: str = ""
    """How bright each tile of the sketch is."""


def picture_of(scan: Scan) -> Picture:
    pixels = scan.pixels
    if not scan.is_volume and _is_grey(pixels):
        pixels = pixels[..., :1]  # A grey picture is the same picture when it is saved in colour.
    digest = hashlib.sha256(str(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels).data)
    greys = [small for plane in _planes(pixels) for small in _greys(plane)]
    return Picture(digest.hexdigest(), _sketch(greys).hex(), _tones(greys[0]).hex())


def copies(pictures: Sequence[Picture]) -> Iterator[tuple[int, int]]:
    """Pairs of places that show one picture: enough of them to link every copy with its fellows."""
    places = defaultdict(list)
    for place, picture in enumerate(pictures):
        places[picture.pixels].append(place)
    for first, *others in places.values():
        yield from ((first, other) for other in others)
    distinct = [first for first, *_ in places.values()]
    joined = b"".join(bytes.fromhex(pictures[p].sketch) or bytes(_WIDTH) for p in distinct)
    rows = np.frombuffer(joined, np.int8).reshape(-1, _WIDTH).astype(np.float32)
    rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None].clip(1)
    suspects = _with_a_neighbour(rows)
    for start in range(0, len(suspects), _SUSPECTS_AT_ONCE):
        some = suspects[start : start + _SUSPECTS_AT_ONCE]
        for row, cosines in zip(some, rows[some] @ rows.T, strict=True):
            cosines[row] = 0
            crowd = np.partition(cosines, -_CROWD)[-_CROWD] if len(rows) > _CROWD else 0
            near = np.flatnonzero(cosines > max(_ALIKE, 1 - _CLEAR * (1 - crowd) + 1e-4))
            for other in near:
                one, two = distinct[row], distinct[other]
                toned_alike = _same_tones(pictures[one], pictures[two])
                if toned_alike or _same_tiles(rows[row], rows[other]):
                    yield one, two


def _with_a_neighbour(rows: NDArray[np.float32]) -> NDArray[np.intp]:
    """The places of the unit sketches that have another one nearby. Each pair is tried once."""
    nearest = np.zeros(len(rows), np.float32)
    blocks = [slice(start, start + _BLOCK) for start in range(0, len(rows), _BLOCK)]
    for one, other in combinations_with_replacement(blocks, 2):
        cosines = rows[one] @ rows[other].T
        if one == other:
            np.fill_diagonal(cosines, 0)
        nearest[one] = np.maximum(nearest[one], cosines.max(1))
        nearest[other] = np.maximum(nearest[other], cosines.max(0))
    return np.flatnonzero(nearest > _ALIKE)


def _is_grey(pixels: NDArray[np.float32]) -> bool:
    """A middle row settles it for nearly every picture in colour."""
    parts = pixels[0, pixels.shape[1] // 2], pixels
    channels = range(1, pixels.shape[-1])
    return all((part[..., c] == part[..., 0]).all() for part in parts for c in channels)


def _same_tones(one: Picture, other: Picture) -> bool:
    pairs = zip(bytes.fromhex(one.tones), bytes.fromhex(other.tones), strict=True)
    return all(abs(ours - theirs) <= _TONE_GAP for ours, theirs in pairs)


def _same_tiles(one: NDArray[np.float32], other: NDArray[np.float32]) -> bool:
    energy, shared = (
        each.reshape(-1, _NUMBERS).sum(1) for each in ((one**2 + other**2) / 2, one * other)
    )
    strong = energy > _FAINT * energy.max()
    gaps = 1 - shared[strong] / energy[strong]
    return bool(gaps.max() < max(_TILE_GAP, _UNUSUAL * np.quantile(gaps, 0.4)))


def _planes(pixels: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    """Rows x columns x channels: a loop's middle frame, or a few slices of a volume."""
    if pixels.ndim != 3:
        return [pixels[len(pixels) // 2]]
    depths = (pixels.shape[2] * place // (_SLICES + 1) for place in range(1, _SLICES + 1))
    return [pixels[:, :, depth, None] for depth in depths]


def _tones(small: NDArray[np.float64]) -> bytes:
    means = (_tiled(small).mean(1) - small.mean()) / (np.ptp(small) or 1)
    return bytes(np.rint(128 + 127 * means).astype(np.uint8))


def _sketch(greys: list[NDArray[np.float64]]) -> bytes:
    tiles = np.hstack([_tiled(_detail(small)) for small in greys])
    sums = (tiles @ _signs(tiles.shape[1])).ravel()
    peak = np.abs(sums).max()
    return np.rint(sums * 127 / peak).astype(np.int8).tobytes() if peak else b""


@cache
def _signs(rows: int) -> NDArray[np.float64]:
    bits = hashlib.shake_128(b"sketch").digest(rows * _NUMBERS)
    return np.frombuffer(bits, np.uint8).reshape(-1, _NUMBERS) % 2 * 2.0 - 1


def _tiled(detail: NDArray[np.float64]) -> NDArray[np.float64]:
    """A row for each tile."""
    side = len(detail) // _TILES
    return detail.reshape(_TILES, side, _TILES, side).swapaxes(1, 2).reshape(_TILES**2, -1)


def _greys(plane: NDArray[np.float32]) -> list[NDArray[np.float64]]:
    """On each grid."""
    grey = plane @ _LUMA if plane.shape[2] == 3 else np.ascontiguousarray(plane[..., 0])
    image, way = Image.fromarray(grey), Image.Resampling.BILINEAR
    return [np.asarray(image.resize((grid, grid), way), np.float64) for grid in _GRIDS]


def _detail(small: NDArray[np.float64]) -> NDArray[np.float64]:
    """Of the same shape, and of length 1 together."""
    if not np.ptp(small):
        return np.zeros_like(small)
    detail = (small - uniform_filter(small, 3, mode="nearest")) / (_FULL_DETAIL * np.ptp(small))
    detail = detail.clip(-1, 1)
    return np.asarray(detail / (np.linalg.norm(detail) or 1))
