"""Whether two scores differ by more than chance: an interval of the difference, and a verdict."""

import math
from collections.abc import Sequence

from fedsim.metrics.intervals import FEWEST_PATIENTS, Estimate, Interval, Scores, mean_of
from fedsim.metrics.shares import Shares


def unpaired(before: Estimate, after: Estimate) -> Scores:
    """For scores on different patients, from their own intervals (Newcombe's method).

    On the same patients it errs on the wide side.
    """
    (old, was), (new, now) = before, after
    if old is None or new is None or not (was and now):
        return _change(old, new, None, paired=False)
    below, above = math.hypot(new - now[0], was[1] - old), math.hypot(now[1] - new, old - was[0])
    return _change(old, new, [new - old - below, new - old + above], paired=False)


def unpaired_mean(before: Sequence[Estimate], after: Sequence[Estimate]) -> Scores:
    """For the means over the same classes, such as two balanced accuracies."""
    return unpaired(mean_of(before), mean_of(after))


def against(baseline: float | None, score: Estimate) -> Scores:
    """The baseline is a fixed number."""
    return unpaired(Estimate(baseline, None if baseline is None else [baseline] * 2), score)


def between(before: Shares, after: Shares, *, paired: bool) -> tuple[dict[str, Scores], Scores]:
    """The change in each share that has cases in both, and in the mean of those."""
    shared = {*before.defined().names} & {*after.defined().names}
    old, new = before.only(shared), after.only(shared)
    enough = all(sum(site.patients for site in s.sites) >= FEWEST_PATIENTS for s in (old, new))
    was, now = old.each(), new.each()
    ends = [*zip(was.values(), now.values(), strict=True), (old.mean(), new.mean())]
    if paired:
        each, mean = new.gains(old)
        intervals = [gain.interval for gain in (*each, mean)]
    else:
        intervals = [unpaired(*pair)["interval"] for pair in ends]
    *rows, overall = (
        _change(first.value, second.value, interval if enough else None, paired=paired)
        for (first, second), interval in zip(ends, intervals, strict=True)
    )
    return dict(zip(now, rows, strict=True)), overall


def _change(
    before: float | None, after: float | None, interval: Interval | None, *, paired: bool
) -> Scores:
    return {
        "before": before,
        "after": after,
        "difference": None if before is None or after is None else after - before,
        "interval": interval,
        "verdict": interval and _verdict(*interval),
        "paired": paired,
    }


def _verdict(low: float, high: float) -> str:
    return "better" if low > 1e-12 else "worse" if high < -1e-12 else "noise"
