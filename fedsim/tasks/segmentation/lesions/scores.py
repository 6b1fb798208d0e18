"""What a structure's row in a report says of lesions and volumes, and the tables that show it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedsim.metrics.intervals import (
    NOT_SENT,
    UNDEFINED,
    Estimate,
    Scores,
    exact,
    exact_interval,
    reported,
)
from fedsim.protocol import MaskCounts
from fedsim.tasks.base import Column, Rows
from fedsim.tasks.segmentation.lesions.matching import LEAST_OVERLAP

_COUNTS = ("lesions_found", "lesions_missed", "false_lesions", "with_false_lesion")
_MEANS = {"true_ml": "true", "drawn_ml": "drawn", "volume_error_ml": "error"}

_UNCOUNTED = "These tests are from before the hospitals counted lesions."
_NO_SUMS = "Volumes are not summed for a subgroup, or in tests from before they were measured."
_UNMEASURED = (
    "A volume needs 3D images with a known spacing, and a hospital sends none for fewer patients "
    "than its min_class_size."
)
_RULE = (
    "A lesion is one connected piece of a structure, of any size. It is found if a drawn piece "
    f"overlaps it by at least {LEAST_OVERLAP:.0%} of their union, and one piece finds only one "
    "lesion. Every other drawn piece is a false lesion."
)
_BY_PATIENT = (
    "A patient counts at most once, split between found and missed as their lesions are. These "
    "are estimated apart from the counts for Dice, so the totals may differ. No volume is sent: "
    "'fedsim evaluate' measures that at the hospital, for 3D images."
)
_VOLUMES = Rows(
    key="structures",
    heading="Volume in millilitres",
    noun="Structure",
    scores=(),
    columns=(
        Column("Cases with it", "present", "count"),
        Column("Measured", "volume_cases", "count"),
        Column("True", "true_ml", "amount"),
        Column("Drawn", "drawn_ml", "amount"),
        Column("Mean absolute error", "volume_error_ml", "amount"),
    ),
    note="Volumes are means over the measured cases. A structure that was not drawn has 0 ml.",
)


def of_structure(name: str, parts: Sequence[MaskCounts], units: int, unit: str) -> Scores:
    """With `intervals` and `undefined`. `parts` are of the sites that score this structure."""
    counts, sensitivity, reasons = _lesions(name, parts)
    scores = reported({"lesion_sensitivity": sensitivity}, reasons, units, unit)
    sums = [part.volumes[name] for part in parts if part.volumes and name in part.volumes]
    why = _UNMEASURED
    if any(part.volumes is None for part in parts):
        sums, why = [], NOT_SENT if any(part.noise for part in parts) else _NO_SUMS
    cases = sum(each.cases for each in sums)
    means = {
        key: sum(getattr(each, field) for each in sums) / cases if cases else None
        for key, field in _MEANS.items()
    }
    scores["undefined"] |= {key: reasons[key] for key, count in counts.items() if count is None}
    scores["undefined"] |= {} if cases else dict.fromkeys(means, why)
    return scores | counts | {"volume_cases": cases} | means


def _lesions(name: str, parts: Sequence[MaskCounts]) -> tuple[Scores, Estimate, dict[str, str]]:
    """The counts, the share found, and the reason for each that may be None."""
    told = [part.lesions[name] for part in parts if part.lesions is not None]
    if len(told) < len(parts):
        reasons = dict.fromkeys([*_COUNTS, "lesion_sensitivity"], _UNCOUNTED)
        return dict.fromkeys(_COUNTS), UNDEFINED, reasons
    found, missed, false, with_false, squares = (
        sum(getattr(each, key) or 0 for each in told)
        for key in ("found", "missed", "false", "with_false", "squares")
    )
    lesions, noise = found + missed, sum(part.noise.get("lesions", 0.0) for part in parts)
    sensitivity = exact(found, lesions, noise)
    if squares:  # As if a patient's lesions were all found or all missed: Kish's effective number.
        sensitivity = Estimate(
            found / lesions, exact_interval(found / lesions, lesions**2 / squares)
        )
    counts = dict(zip(_COUNTS, (found, missed, None if noise else false, with_false), strict=True))
    reasons = {"false_lesions": NOT_SENT, "lesion_sensitivity": "No test case has a lesion."}
    return counts, sensitivity, reasons


def tables(scores: Mapping[str, Any]) -> Iterator[Rows]:
    """Those that these scores can fill."""
    rows, estimated = scores["structures"].values(), bool(scores.get("estimated"))
    if not rows or any(row["lesions_found"] is None for row in rows):
        return
    measured = any(row["volume_cases"] for row in rows)
    columns = (
        Column("Found", "lesions_found", "count"),
        Column("Missed", "lesions_missed", "count"),
        Column("Share found", "lesion_sensitivity", "interval"),
        *[Column("False", "false_lesions", "count")] * (not estimated),
        Column("Cases with a false one", "with_false_lesion", "count"),
    )
    if estimated:
        columns = (*columns[:-1], columns[-1]._replace(title="With a false one"))
    besides = _BY_PATIENT if estimated else "" if measured else _UNMEASURED
    heading = "Lesions, by patient" if estimated else "Lesions"
    yield Rows("structures", heading, "Structure", (), columns, f"{_RULE} {besides}".strip())
    if measured:
        partly = any(row["volume_cases"] < row["present"] for row in rows)
        yield _VOLUMES._replace(note=_VOLUMES.note + f" {_UNMEASURED}" * partly)
