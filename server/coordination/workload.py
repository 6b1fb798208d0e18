"""The work that each step of a run stands for, behind the estimate of the time left."""

from fedsim.protocol import SplitName
from server.planning.plan import Plan

# A training step costs about this many forward passes through the top.
_TRAINING_COST = 2.4

Step = tuple[int, int | str]
"""A stage, with a round's number or else "calibrate" or "evaluate"."""


def workload(plan: Plan, epochs: int, rounds: int) -> dict[Step, float]:
    """In passes of one image through the top, if the feature caches are cold."""
    shape = next(iter(plan.sites.values())).software.shape
    encoding = shape.depth / shape.top_blocks

    def cases(sites: list[str], *splits: SplitName) -> int:
        return sum(plan.sites[name].splits[split] for name in sites for split in splits)

    work: dict[Step, float] = {}
    for stage, teachers in plan.turns.items():
        training = sum(plan.batch(stage, name).cases for name in teachers)
        epoch = _TRAINING_COST * training + cases(teachers, "validation")
        work |= {(stage, number): epochs / rounds * epoch for number in range(1, rounds + 1)}
        work[stage, 1] += training + encoding * (
            training + cases(plan.newcomers(stage), "validation")
        )
        work[stage, rounds] += training
        work[stage, "calibrate"] = cases(plan.calibrators(stage), "validation")
        work[stage, "evaluate"] = cases(plan.testers(stage), "test") * (1 + encoding * (stage == 1))
    return work
