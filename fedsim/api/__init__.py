"""fedsim from Python: a function for each command.

A function has the room do the work that its command has, and imports it only when called. Where
more than that is needed, the body is here and the command calls it.
"""

from fedsim.api.auditing import audit
from fedsim.api.data import backbones, cache, check, federate, import_dataset, split
from fedsim.api.erasing import erase
from fedsim.api.models.exporting import export
from fedsim.api.models.using import Model, evaluate, finish, load_model, monitor, predict, zero_shot
from fedsim.api.results import Report, delete_run, report, runs
from fedsim.api.studies import compare, reproduce, validate
from fedsim.api.training import join, repeat, score, simulate, update, withdraw

__all__ = [
    "Model",
    "Report",
    "audit",
    "auditing",
    "backbones",
    "cache",
    "check",
    "compare",
    "data",
    "delete_run",
    "erase",
    "erasing",
    "evaluate",
    "export",
    "federate",
    "finish",
    "import_dataset",
    "join",
    "load_model",
    "models",
    "monitor",
    "predict",
    "repeat",
    "report",
    "reproduce",
    "results",
    "runs",
    "score",
    "simulate",
    "split",
    "studies",
    "training",
    "update",
    "validate",
    "withdraw",
    "zero_shot",
]
