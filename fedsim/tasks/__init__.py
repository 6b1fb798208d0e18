"""What is learnt from an image. A `Task` owns its targets, loss, metrics and report rows.

Nothing outside this package knows a task by its name. Importing it loads no torch.
"""

from fedsim.tasks.base import Outlined, Rows, Task, Validation
from fedsim.tasks.classification.task import Classification
from fedsim.tasks.findings.task import Findings
from fedsim.tasks.grades.task import Grades
from fedsim.tasks.segmentation.task import Segmentation

__all__ = [
    "DEFAULT_TASK",
    "METRICS",
    "TASKS",
    "Outlined",
    "Rows",
    "Task",
    "Validation",
    "classification",
    "findings",
    "readout",
    "scores",
    "segmentation",
    "tallies",
    "task_for",
]

TASKS: dict[str, Task] = {
    task.name: task for task in (Classification(), Segmentation(), Findings(), Grades())
}
DEFAULT_TASK = TASKS[Classification.name]
METRICS = {key: metric for task in TASKS.values() for key, metric in task.metrics.items()}


def task_for(target: str) -> Task:
    """The one to suggest for data that has only such targets."""
    return next(task for task in TASKS.values() if task.target == target)
