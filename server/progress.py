"""How far a run has come: the events that it sends, and the work that each step stands for."""

from collections.abc import Sequence

from fedsim.config import TrainSettings
from fedsim.protocol import Description

# A training step costs about this many forward passes through the top.
_TRAINING_COST = 2.4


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

    def evaluated(self, stage: int, accuracy: float | None, balanced: float | None) -> None:
        """A stage has ended, with these scores over the sites so far."""

    def note(self, text: str) -> None:
        """Something that the user should know."""


class Workload:
    """Each step's work, in passes of one image through the top, if the feature caches are cold."""

    def __init__(self, order: Sequence[Description], train: TrainSettings) -> None:
        shape = order[0].software.shape
        self._train, self._encoding = train, shape.depth / shape.top_blocks
        self._training = [sum(site.train.values()) for site in order]
        self._validation = [sum(site.validation.values()) for site in order]
        self._test = sum(sum(site.test.values()) for site in order)

    def round(self, stage: int, number: int) -> float:
        training, validation = self._training[stage - 1], self._validation[stage - 1]
        work = len(self._train.epochs_of(number)) * (_TRAINING_COST * training + validation)
        if number == 1:
            work += training + self._encoding * (training + validation)
        return work + (training if number == self._train.rounds else 0)

    def calibration(self, stage: int) -> float:
        return sum(self._validation[:stage])

    def evaluation(self, stage: int) -> float:
        return self._test * (1 + (self._encoding if stage == 1 else 0))

    def total(self) -> float:
        rounds = range(1, self._train.rounds + 1)
        return sum(
            sum(self.round(stage, number) for number in rounds)
            + self.calibration(stage)
            + self.evaluation(stage)
            for stage in range(1, len(self._training) + 1)
        )
