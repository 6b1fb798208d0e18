"""The two one-shot services of compose.yaml."""

from fedsim.cli import training
from fedsim.cli.program import group, run_to_exit
from server.deploy.setup.volumes import SERVER, has_run, prepare
from server.store import Workspace


def run() -> None:
    """Start a run, unless there has been one since `prepare`. Resuming a finished one prints it."""
    training.run(superlink=str(SERVER), resume=has_run(Workspace()))


if __name__ == "__main__":
    run_to_exit(group({"prepare": prepare, "run": run}))
