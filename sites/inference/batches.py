"""Answer many cases in their order: readers decode the next while the model judges a batch."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from fedsim.errors import InputError
from sites.imaging import Scan
from sites.imaging.limits import decode_each
from sites.inference.answer import Answer
from sites.inference.prepared import Prepared
from sites.inference.trained import TrainedModel

Item = TypeVar("Item")
Outcome = tuple[Scan, Answer] | Exception
"""The scan has its pixels only if attention was asked for. The exception is one of `FAULTS`."""

FAULTS = (InputError, FloatingPointError, MemoryError)
"""What keeps one case from an answer, and no other."""

_MOST_BYTES = 2**28
"""In a batch, and again in what waits behind it. Each may be exceeded by the last scans read."""


def answer_each(
    model: TrainedModel,
    items: Iterable[Item],
    read: Callable[[Item], Scan],
    *,
    attention: bool = False,
    alone: bool = False,
) -> Iterator[Outcome]:
    """One outcome for each item. `read` is called in several threads.

    The last digits of an answer depend on its batch, unless each scan passes `alone`, as it does
    for attention.
    """
    most = 1 if alone or attention else model.batch_size

    def prepare(item: Item) -> Prepared:
        return model.prepare(read(item), keep_pixels=attention)

    for batch in _batches(_read_ahead(items, prepare, 2 * model.batch_size), most):
        outcomes = _outcomes(
            model, [each for each in batch if isinstance(each, Prepared)], attention
        )
        yield from (next(outcomes) if isinstance(each, Prepared) else each for each in batch)
        batch.clear()


def _read_ahead(
    items: Iterable[Item], prepare: Callable[[Item], Prepared], ahead: int
) -> Iterator[Prepared | Exception]:
    """While too much waits, readers pass items over, and these are read when their turn comes."""
    lock, waiting, short_of_memory = threading.Lock(), 0, set[int]()

    def attempt(numbered: tuple[int, Item]) -> Prepared | Exception:
        nonlocal waiting
        number, item = numbered
        try:
            prepared = prepare(item)
        except FAULTS as error:
            if isinstance(error, MemoryError) and number not in short_of_memory:
                short_of_memory.add(number)
                raise  # `decode_each` tries it once more, alone.
            return bare(error)
        with lock:
            waiting += prepared.size
        return prepared

    def if_room(numbered: tuple[int, Item]) -> Prepared | Exception | tuple[int, Item]:
        return attempt(numbered) if waiting < _MOST_BYTES else numbered

    for each in decode_each(enumerate(items), if_room, ahead):
        (result,) = decode_each([each], attempt) if isinstance(each, tuple) else [each]
        if isinstance(result, Prepared):
            with lock:
                waiting -= result.size
        yield result


def _batches(
    results: Iterable[Prepared | Exception], most: int
) -> Iterator[list[Prepared | Exception]]:
    """Each closes once it has `most` frames."""
    batch: list[Prepared | Exception] = []
    frames = size = 0
    for each in results:
        batch.append(each)
        frames += len(each.views) if isinstance(each, Prepared) else 1
        size += each.size if isinstance(each, Prepared) else 0
        if frames >= most or size >= _MOST_BYTES:
            yield batch
            batch, frames, size = [], 0, 0
    if batch:
        yield batch


def _outcomes(model: TrainedModel, batch: Sequence[Prepared], attention: bool) -> Iterator[Outcome]:
    """If a batch fails, each of its scans is judged alone, to find those at fault."""
    outcomes: Iterable[Outcome]
    try:
        answers = [model.attended(each) for each in batch] if attention else model.answers(batch)
        outcomes = [(each.scan, answer) for each, answer in zip(batch, answers, strict=True)]
    except FAULTS as error:
        singly = (next(_outcomes(model, [each], attention)) for each in batch)
        outcomes = singly if batch[1:] else [bare(error)]
    yield from outcomes


def bare(error: Exception) -> Exception:
    """Its traceback and its causes would keep the pixels alive."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
