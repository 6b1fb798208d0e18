"""Whether two scores differ by more than chance: an interval of the difference, and a verdict."""

import math
from collections.abc import Iterable, Sequence
from itertools import starmap
from statistics import fmean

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
    old, new = _shared(before, after)
    enough = min(old.units, new.units) >= FEWEST_PATIENTS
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


def over_sites(sites: Iterable[tuple[Shares, Shares]], *, paired: bool) -> Scores:
    """The change in the plain mean over sites of the mean of each one's shares, before and after.

    A site without shares is left out.
    """
    pairs = [(old, new) for old, new in starmap(_shared, sites) if old.names]
    was, now = (mean_of([pair[end].mean() for pair in pairs]) for end in (0, 1))
    interval = Shares.mean_gain(pairs).interval if paired else unpaired(was, now)["interval"]
    enough = all(sum(pair[end].units for pair in pairs) >= FEWEST_PATIENTS for end in (0, 1))
    return _change(was.value, now.value, interval if enough else None, paired=paired)


def over_repeats(changes: Sequence[Scores]) -> Scores:
    """The mean of changes that may rest on the same patients, so that none narrows the interval."""
    given = [change for change in changes if change["difference"] is not None]
    was, now = (fmean(c[end] for c in given) if given else None for end in ("before", "after"))
    mean = mean_of([Estimate(c["difference"], c["interval"]) for c in given], len(given))
    return _change(was, now, mean.interval, paired=all(change["paired"] for change in changes))


def _shared(before: Shares, after: Shares) -> tuple[Shares, Shares]:
    names = {*before.defined().names} & {*after.defined().names}
    return before.only(names), after.only(names)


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
