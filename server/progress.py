"""The events that a run sends as it goes."""

from collections.abc import Sequence

from fedsim.protocol import Description


class Listener:
    """Hears of a run's progress. This one ignores it."""

    def opened(self, run_id: str) -> None:
        """The run is on record, and from now on can be resumed."""

    def planned(self, order: Sequence[Description], done: float, total: float) -> None:
        """The schedule is known, and with it the work in all and that done before resuming."""

    def working(self, activity: str) -> None:
        """A step begins."""

    def advanced(self, work: float) -> None:
        """A step is committed."""

    def note(self, text: str) -> None:
        """Something that the user should know."""
