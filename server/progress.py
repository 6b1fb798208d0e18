"""The events that a run sends as it goes."""

from collections.abc import Callable, Sequence
from functools import partial

from fedsim.protocol import Description


class Listener:
    """Hears of a run's progress. This one ignores it."""

    def opened(self, run_id: str, /) -> None:
        """The run is on record, and from now on can be resumed."""

    def planned(self, order: Sequence[Description], done: float, total: float, /) -> None:
        """The schedule is known, and with it the work in all and that done before resuming."""

    def working(self, activity: str, /) -> None:
        """A step begins."""

    def advanced(self, work: float, /) -> None:
        """A step is committed."""

    def note(self, text: str, /) -> None:
        """Something that the user should know."""


def relay(hear: Callable[..., None]) -> Listener:
    """One that calls `hear` with each event's name, and then its arguments."""
    listener = Listener()
    for event in (name for name in vars(Listener) if not name.startswith("_")):
        setattr(listener, event, partial(hear, event))
    return listener
