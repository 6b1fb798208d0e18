"""Go through all of a site's images, a few at a time."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fedsim.errors import InputError
from sites.imaging.limits import is_out_of_memory, one_scan

Item = TypeVar("Item")
Result = TypeVar("Result")

_READERS = 4
_QUEUED = 256


def decode_each(items: Sequence[Item], work: Callable[[Item], Result]) -> Iterator[Result]:
    """The results in order, within the memory that there is. They must not hold the scans.

    Work that runs out of memory beside other work is done again alone, so the results never
    depend on what was decoded at the same moment.
    """

    def attempt(item: Item) -> list[Result]:
        try:
            with one_scan():
                return [work(item)]
        except Exception as error:
            if is_out_of_memory(error):
                return []
            raise

    for start in range(0, len(items), _QUEUED):
        batch = items[start : start + _QUEUED]
        with ThreadPoolExecutor(_READERS) as readers:
            attempts = list(readers.map(attempt, batch))
        for item, done in zip(batch, attempts, strict=True):
            yield done[0] if done else work(item)


def inspect_each(
    items: Sequence[Item], inspect: Callable[[Item], Result]
) -> Iterator[tuple[Item, Result | InputError]]:
    """As `decode_each`, but each item with its result or with what is wrong with its file."""

    def attempt(item: Item) -> Result | InputError:
        try:
            return inspect(item)
        except InputError as error:
            return InputError(str(error))  # Its traceback would keep the pixels alive.

    return zip(items, decode_each(items, attempt), strict=True)
