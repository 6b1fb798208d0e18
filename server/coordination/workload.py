"""The work that each step of a run stands for, behind the estimate of the time left."""

from fedsim.protocol import SplitName
from server.planning.plan import Plan
from server.store.tables import Run

# A training step costs about this many forward passes through the top.
_TRAINING_COST = 2.4


class Workload:
    """In passes of one image through the top, if the feature caches are cold."""

    def __init__(self, plan: Plan, epochs: int, rounds: int) -> None:
        shape = next(iter(plan.sites.values())).software.shape
        self._plan, self._epochs, self._rounds = plan, epochs, rounds
        self._encoding = shape.depth / shape.top_blocks

    def round(self, stage: int, number: int) -> float:
        teachers = self._plan.turns[stage]
        training, validation = self._cases(teachers, "train"), self._cases(teachers, "validation")
        work = self._epochs / self._rounds * (_TRAINING_COST * training + validation)
        if number == 1:
            cold = self._cases(self._plan.newcomers(stage), "train", "validation")
            work += training + self._encoding * cold
        return work + (training if number == self._rounds else 0)

    def calibration(self, stage: int) -> float:
        return self._cases(self._plan.calibrators(stage), "validation")

    def evaluation(self, stage: int) -> float:
        return self._cases(self._plan.testers(stage), "test") * (1 + self._encoding * (stage == 1))

    def total(self) -> float:
        return sum(
            sum(self.round(stage, number + 1) for number in range(self._rounds))
            + self.calibration(stage)
            + self.evaluation(stage)
            for stage in self._plan.stages
        )

    def done(self, run: Run) -> float:
        return (
            sum(self.round(*step) for step in {(row.stage, row.number) for row in run.rounds})
            + sum(self.calibration(row.number) for row in run.stages)
            + sum(map(self.evaluation, {row.stage for row in run.metrics}))
        )

    def _cases(self, sites: list[str], *splits: SplitName) -> int:
        return sum(self._plan.sites[name].splits[split] for name in sites for split in splits)
