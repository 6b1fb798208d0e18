"""The two one-shot services of compose.yaml, within its containers. The paths are its mounts."""

import shutil
import sys
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fedsim.cli.commands import training
from fedsim.cli.program import group, run_to_exit
from fedsim.fingerprints import fingerprint
from fedsim.hosting.sources import deployed
from fedsim.io.files import write_atomically
from fedsim.methods.resolving import resolve_settings
from fedsim.settings.sections import DEFAULT_EPSILON, NO_NOISE, AbsenceSettings
from server.deploy.setup.deployment import CONTROL_PORT, Deployment
from server.deploy.setup.enrolment import create
from server.deploy.setup.plan import Plan
from server.planning.options import Options
from server.store import Workspace

_SERVER, _SITES = Path("/server"), Path("/sites")


def prepare(source: str) -> None:
    """`source` is a plan's file or a demo's name. What was prepared for it before is kept."""
    written = Path(source).read_text(encoding="utf-8") if source.endswith(".json") else None
    stamp = _SERVER / f"prepared-{fingerprint(written or source)[:16]}"
    if stamp.exists():
        return
    for old in _SERVER.glob("prepared-*"):
        old.unlink()
    plan = Plan.model_validate_json(written) if written else _generate(source)
    _download(plan)
    # The hospitals work one at a time, so each may have to wait for all the others.
    patience = {"absence.deadline": AbsenceSettings().deadline * len(plan.specs)}
    plan = plan.model_copy(update={"settings": patience | plan.settings})
    kits = {site: _SITES / str(n) / "kit" for n, site in enumerate(plan.roster.sites, start=1)}
    policy = _policy(plan) | {"account": f"account-{stamp.name}"}
    options = {"cache": "cache", "lock": "/turns/lock", "privacy": policy}
    # One person runs all these hospitals. Each key goes to a volume that only its own one mounts.
    create(Deployment(_SERVER), plan, "superlink:8443", CONTROL_PORT, kits, options, with_keys=True)
    write_atomically(stamp, datetime.now(UTC).isoformat().encode())


def run() -> None:
    """Start a run, unless there has been one since `prepare`. Resuming a finished one prints it."""
    (stamp,) = _SERVER.glob("prepared-*")
    prepared, workspace = datetime.fromisoformat(stamp.read_text(encoding="ascii")), Workspace()
    resume = any(workspace.load(latest).began > prepared for latest in workspace.run_ids()[-1:])
    training.run(superlink=str(_SERVER), resume=resume)


def _policy(plan: Plan) -> dict[str, Any]:
    """The hospitals' default, unless the one person who runs them all has asked for more."""
    asked = resolve_settings(deployed(plan.settings)).privacy
    unlimited = asked.epsilon is None or asked.exact_counts
    epsilon = NO_NOISE if unlimited else max(asked.epsilon or 0, DEFAULT_EPSILON)
    return {"epsilon": epsilon, "delta": asked.delta, "exact_counts": asked.exact_counts}


def _generate(demo: str) -> Plan:
    print("Preparing the demo's images", file=sys.stderr)
    with TemporaryDirectory() as cache:
        plan = Plan.of_federation(Options(demo=demo, cache=Path(cache)))
        for number, site in enumerate(plan.roster.sites, start=1):
            images = plan.specs[site]["path"]
            shutil.copytree(images, _SITES / str(number) / "data", dirs_exist_ok=True)
    specs = {site: spec | {"path": "/data"} for site, spec in plan.specs.items()}
    return plan.model_copy(update={"specs": specs})


def _download(plan: Plan) -> None:
    """The hospitals' network has no way out."""
    from fedsim.backbone import Clip, choose_device, find_checkpoint

    settings = resolve_settings(deployed(plan.settings))
    print(f"Fetching {settings.backbone.name}", file=sys.stderr)
    find_checkpoint(settings.backbone.name)
    if settings.zero_shot.model:
        Clip(settings.zero_shot, choose_device("cpu"))


if __name__ == "__main__":
    run_to_exit(group({"prepare": prepare, "run": run}))
