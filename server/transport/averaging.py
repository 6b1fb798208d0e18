"""Flower's own weighted mean, for methods that average what sites return."""

from collections.abc import Sequence

from flwr.app import ArrayRecord, MetricRecord, RecordDict
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

from fedsim.tensors import Tensors


def average(parts: Sequence[Tensors], cases: Sequence[int]) -> Tensors:
    records = [
        RecordDict({"tensors": ArrayRecord(part), "weight": MetricRecord({"cases": count})})
        for part, count in zip(parts, cases, strict=True)
    ]
    return dict(aggregate_arrayrecords(records, "cases").to_torch_state_dict())
