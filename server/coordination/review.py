"""Hold an update's model against the one before it, on each site's validation cases."""

from fedsim import protocol
from fedsim.tasks import TASKS
from fedsim.tensors import Tensors, prefixed
from server.coordination.scoring import Context
from server.errors import refusal
from server.planning.change import Review, change_of
from server.planning.plan import Plan
from server.store import Journal, tables
from server.transport.messenger import Messenger


def stage_before_update(run: tables.Run, plan: Plan) -> int:
    """The last before this run's new turns. 0 if it has none, or has been reviewed."""
    if not run.change or (change := change_of(run)).action != "update" or change.review:
        return 0
    return min((stage for stage, by in plan.updates.items() if by == run.id), default=1) - 1


def review(
    journal: Journal,
    messenger: Messenger,
    context: Context,
    base: int,
    before: Tensors,
    after: Tensors,
) -> None:
    """`before` is the model of the stage `base`. The verdict goes on the run's record."""
    run = journal.load()
    plan, change, task = Plan.of(run), change_of(run), TASKS[run.settings["task"]]
    request = protocol.Review(
        **context, before=plan.scope(base), batches_before=plan.latest_batches(base)
    )
    models = prefixed("before", before) | prefixed("after", after)
    replies = messenger.ask(plan.present([*plan.sites]), request, models, protocol.Reviewed, {})
    said = {name: replies[name].header for name in plan.sites if name in replies}
    for name in (name for name, each in said.items() if each.metric not in task.judged):
        raise refusal(name, "it names a score that the task does not have")
    change = change.model_copy(update={"review": Review.of(said, change.margin or 0.0)})
    journal.workspace.update(run.id, change=change.model_dump())
