"""The one way in for data: for `check`, `run`, `join`, `evaluate` and the dry runs alike."""

from sites.gate.admission import Admission, admit, admit_for_testing, admit_site
from sites.gate.examination import SKIP_ADVICE, Examination, Problem, examine
from sites.gate.keeping import (
    Kept,
    kept_by,
    revised,
    seen_among,
    with_classes,
    with_pictures,
)
from sites.gate.looks import LookCache, forget_looks
from sites.gate.opening import take_up
from sites.gate.renewing import Cohorts, renewed

__all__ = [
    "SKIP_ADVICE",
    "Admission",
    "Cohorts",
    "Examination",
    "Kept",
    "LookCache",
    "Problem",
    "admit",
    "admit_for_testing",
    "admit_site",
    "examine",
    "forget_looks",
    "kept_by",
    "renewed",
    "revised",
    "seen_among",
    "take_up",
    "with_classes",
    "with_pictures",
]
