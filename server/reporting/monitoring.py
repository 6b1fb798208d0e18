"""What `fedsim monitor` found of a run's model. It lies in the run's folder, and goes with it.

docs/reference/monitoring.md has the format.
"""

import json
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedsim.errors import InputError
from fedsim.fingerprints import fingerprint
from fedsim.io.export import ModelManifest
from fedsim.io.files import write_atomically
from fedsim.settings.sections import PrivacySettings
from server.store import Workspace

Watch = dict[str, Any]

FORMAT = 1
_FOLDER = "monitoring"
_STORED = (
    *("format", "run", "name", "finished_at", "task", "metric"),
    *("false_alarm_rate", "fewest_patients", "cautions"),
)


def workspace_for(model: ModelManifest, given: Path | None) -> Workspace | None:
    """The one that was `given`, which must hold the model's run; or else the usual one, if it does.

    The figures are exact. So they go beside a run that keeps its counts inexact only on request.
    """
    if given:
        (workspace := Workspace(given)).find(model.run)
    elif model.finished_at or PrivacySettings(**model.settings.get("privacy", {})).guarded:
        return None
    else:
        workspace = Workspace()
    if workspace.run_folder(model.run).is_dir():
        return workspace
    if given:
        raise InputError(f"The files of run {model.run} are not in {given}. Name their workspace.")
    return None


def store_watch(workspace: Workspace, watch: Watch) -> Path | None:
    """Keep its periods that have enough patients, if any, and return the file.

    They take the place of the same hospital's earlier ones that they overlap. The rest stay.
    """
    periods = [each for each in watch["periods"] if each["patients"] >= watch["fewest_patients"]]
    if not periods:
        return None
    folder = workspace.run_folder(watch["run"]) / _FOLDER
    file = folder / f"{fingerprint(watch['name'], watch['finished_at'])[:16]}.json"
    try:
        folder.mkdir(exist_ok=True)
        with FileLock(folder / "lock"):
            earlier = _read(file) if file.exists() else {"periods": []}
            if earlier is None:
                raise InputError(
                    f"{file} is damaged, or from a newer fedsim. Move it away, or upgrade fedsim."
                )
            periods += [old for old in earlier["periods"] if not _overlaps(old, periods)]
            periods.sort(key=lambda each: (each["first"] is None, each["first"], each["last"]))
            record = {key: watch[key] for key in _STORED} | {"periods": periods}
            write_atomically(file, json.dumps(record, indent=2, allow_nan=False).encode())
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    return file


def stored_watches(workspace: Workspace, run_id: str) -> list[Watch]:
    """One for each hospital, by name. A file that cannot be read is passed over."""
    files = (workspace.run_folder(run_id) / _FOLDER).glob("*.json")
    watches = filter(None, map(_read, sorted(files)))
    return sorted(watches, key=lambda watch: (watch["name"], watch["finished_at"] or ""))


def _read(file: Path) -> Watch | None:
    try:
        record = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return None
    whole = isinstance(record, dict) and record.keys() >= {*_STORED, "periods"}
    return record if whole and record["format"] == FORMAT else None


def _overlaps(period: Watch, others: list[Watch]) -> bool:
    """Undated images overlap only undated ones."""
    if period["first"] is None:
        return any(other["first"] is None for other in others)
    dated = (other for other in others if other["first"])
    return any(
        each["first"] <= period["last"] and period["first"] <= each["last"] for each in dated
    )
