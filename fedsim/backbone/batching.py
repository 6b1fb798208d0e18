"""How many cases pass through the backbone at once, where that is not a matter of the recipe."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from fedsim.backbone.base import Backbone
from fedsim.backbone.device import free_memory, memory_errors

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_ON_THE_CPU, _MOST_ON_A_GPU = 64, 256
_FILLS_A_CPU = 2**20
"""Numbers in a batch's tokens. More only fall out of the processor's cache."""
_BYTES_FOR_EACH = 256
"""Of free memory, for each number in a case's tokens. A block holds about a quarter of that."""


def batch_size_for(backbone: Backbone, *, is_volume: bool = False) -> int:
    """For a pass without gradients. It is a power of two, so that it seldom changes.

    On the CPU it depends on the backbone alone, and with it the last bits of every result.
    """
    numbers = backbone.bulk(is_volume=is_volume)
    fitting = min(_FILLS_A_CPU // numbers, _MOST_ON_THE_CPU)
    if (free := free_memory(backbone.device)) is not None:
        fitting = min(free // (_BYTES_FOR_EACH * numbers), _MOST_ON_A_GPU)
    return 1 << (max(fitting, 1).bit_length() - 1)


def halving(
    work: Callable[[Sequence[Item]], Result], items: Sequence[Item], size: int | None = None
) -> Iterator[Result]:
    """`work` on `size` items at a time, or all; and on half as many whenever memory runs out.

    Raises MemoryError if a single item does not fit.
    """
    start, size = 0, size or len(items)
    while start < len(items):
        part = items[start : start + size]
        try:
            with memory_errors():
                result = work(part)
        except MemoryError:
            if len(part) == 1:
                raise
            size = -(-len(part) // 2)
        else:
            start += len(part)
            yield result
