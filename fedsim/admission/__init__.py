"""The rules by which sites are let into a run, judged from what they say of their data.

The server holds every run against them before any training, and `fedsim check` does the same.
"""

from fedsim.admission.federation import check_federation, idle_absence, refusals
from fedsim.admission.labels import (
    MOST_CLASSES,
    grade_refusals,
    list_refusals,
    too_many_classes,
    undeclared,
    undeclared_advice,
)
from fedsim.admission.refusal import Refusal
from fedsim.admission.vocabulary import abbreviates, codes_among_names, nearly_identical

__all__ = [
    "MOST_CLASSES",
    "Refusal",
    "abbreviates",
    "check_federation",
    "codes_among_names",
    "grade_refusals",
    "idle_absence",
    "list_refusals",
    "nearly_identical",
    "refusals",
    "too_many_classes",
    "undeclared",
    "undeclared_advice",
]
