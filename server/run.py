"""`python -m server.run`, the same as `fedsim run`."""

from fedsim.cli.commands.training import run
from fedsim.cli.program import group, run_to_exit

if __name__ == "__main__":
    run_to_exit(group({"run": run}))
