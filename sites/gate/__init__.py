"""The one way in for data: for `check`, `run`, `join`, `evaluate` and the dry runs alike."""

from sites.gate.admission import Admission, admit, admit_for_testing, admit_site
from sites.gate.examination import SKIP_ADVICE, Examination, Problem, examine
from sites.gate.keeping import Kept, kept_by, revised, seen_among, with_classes, with_pictures
from sites.gate.looks import LookCache

__all__ = [
    "SKIP_ADVICE",
    "Admission",
    "Examination",
    "Kept",
    "LookCache",
    "Problem",
    "admit",
    "admit_for_testing",
    "admit_site",
    "examine",
    "kept_by",
    "revised",
    "seen_among",
    "with_classes",
    "with_pictures",
]
