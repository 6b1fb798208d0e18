"""Go through all of a site's images, a few at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from fedsim.errors import InputError, first_few
from sites.case import Case

Result = TypeVar("Result")

READERS = 4
_QUEUED = 256


def inspect_each(
    cases: Sequence[Case], inspect: Callable[[Case], Result]
) -> Iterator[tuple[Case, Result | InputError]]:
    """Each case with its result or its error, in order. Results should not hold pixels."""

    def attempt(case: Case) -> Result | InputError:
        try:
            return inspect(case)
        except InputError as error:
            return InputError(str(error))  # Its traceback would keep the pixels alive.

    with ThreadPoolExecutor(READERS) as readers:
        for start in range(0, len(cases), _QUEUED):
            batch = cases[start : start + _QUEUED]
            yield from zip(batch, readers.map(attempt, batch), strict=True)


def mixed_dimensions(site: Path, is_volume: Mapping[str, bool]) -> list[str]:
    """The problem, if there is one, of a site whose files are partly 2D and partly 3D."""
    volumes = [file for file, volume in is_volume.items() if volume]
    images = [file for file, volume in is_volume.items() if not volume]
    if not (volumes and images):
        return []
    return [
        f"{site} mixes 2D images ({first_few(images, 3)}) with 3D volumes "
        f"({first_few(volumes, 3)}). One model reads one kind: leave the other out."
    ]
