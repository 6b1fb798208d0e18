"""Do a run again from its record, on data that is shown to be the same."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fedsim.errors import InputError, first_few
from fedsim.methods.own import own_method
from fedsim.protocol import Description
from fedsim.settings.files import PATH_SETTINGS, flatten
from fedsim.tasks import TASKS
from server.errors import OLDER_READING
from server.planning.options import Options
from server.progress import relay
from server.reporting.reports import Report, build_report
from server.runs.launch import Launcher
from server.store import Workspace

_MOVABLE = (*PATH_SETTINGS, "method")
_DERIVED = {"intervals", "undefined", "patients", "sites_judged", "too_few", "leanings"}
_DERIVED |= {key for task in TASKS.values() for key in task.site_means}
_SAME = {
    "weights": "backbone weights",
    "preprocessing": "preprocessing",
    "method": "code in its method file",
}


class _Site(BaseModel):
    fingerprint: str


class Record(BaseModel):
    """What repeating reads of a report."""

    run: str
    parent: str | None
    gaps: list[Any]
    order: list[str]
    sites: dict[str, _Site]
    stages: list[Report]
    settings: Report
    software: Report | None


def read_record(workspace: Workspace, source: str | None, now: Options) -> tuple[Record, Options]:
    """`source` is a run or a report's file. `now` may say where folders and files have moved."""
    for key in (key for key in now.values if key not in _MOVABLE):
        raise InputError(
            f"A repeated run keeps its settings, so leave out '{key}'. Only these may be given, "
            f"for files that have moved: {', '.join(_MOVABLE)}."
        )
    if source and (Path(source).exists() or source.endswith(".json")):
        record, options = _from_file(Path(source), now), now
    else:
        record = Record.model_validate(build_report(workspace, source))
        options = Options.model_validate(workspace.load(record.run).options).moved(now)
    if not record.software:
        raise InputError(f"Run {record.run} stopped before it saw any data. Resume it.")
    if record.parent or record.gaps:
        raise InputError(
            f"Run {record.run} comes from another, or sites stayed away, so its settings alone do "
            "not make it. Repeat the run that it comes from, or start a new one."
        )
    if flatten(record.settings).get("privacy.epsilon"):
        raise InputError(
            f"Run {record.run} has noise, which no seed repeats. Start a new run with its "
            "settings: its scores will differ by chance."
        )
    values = flatten(record.settings) | now.values
    return record, options.model_copy(update={"values": values, "preset": None})


def repeat(record: Record, options: Options, launcher: Launcher) -> str:
    """Stops before any training, unless the sites are as they were."""

    def hear(event: str, *arguments: Any) -> None:
        if event == "planned":
            _check_sites(record, arguments[0])
        getattr(launcher.listener, event)(*arguments)

    return replace(launcher, listener=relay(hear)).start(options)


def verdict(record: Record, report: Report) -> str:
    if _scores(record.stages).items() <= _scores(report["stages"]).items():
        return f"Every score equals that of run {record.run}."
    before, now = (
        {"fedsim": software.get("version"), **software.get("libraries", {})}
        for software in (record.software or {}, report["software"])
    )
    changed = [f"{name} was {before.get(name)}" for name in now if before.get(name) != now[name]]
    cause = ", ".join(changed) or "the device or the number of threads may have been another"
    return f"The results differ from those of run {record.run}, where {cause}."


def _scores(stages: list[Report]) -> dict[str, str]:
    """By dotted name. Intervals and the like are worked out anew by each version."""
    values = flatten({str(number): stage for number, stage in enumerate(stages)})
    return {k: json.dumps(v) for k, v in values.items() if _DERIVED.isdisjoint(k.split("."))}


def _from_file(path: Path, now: Options) -> Record:
    try:
        record = Record.model_validate(json.loads(path.read_bytes()))
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is no report"
        raise InputError(
            f"Cannot repeat {path}: {cause}. Give what 'fedsim report --json' printed."
        ) from error
    if not (now.data or now.demo):
        raise InputError("A report does not say where its data is. Give --data or --demo.")
    if own_method(method := record.settings.get("method")) and "method" not in now.values:
        raise InputError(
            f"{path} names code to run, '{method}'. If you have that file and trust it, "
            "name it with --set method=FILE.py:CLASS."
        )
    return record


def _check_sites(record: Record, order: Sequence[Description]) -> None:
    now = {site.site: site.data for site in order}
    then = {name: site.fingerprint for name, site in record.sites.items()}
    if changed := sorted({name for name, _ in now.items() ^ then.items()}):
        raise InputError(
            f"The images, labels or split at {first_few(changed)} are not those of run "
            f"{record.run}. Give --data the data as it was."
            + (f" {OLDER_READING}" if "version" not in record.settings["split"] else "")
        )
    if list(now) != record.order:
        raise InputError(
            f"Run {record.run} had the order {', '.join(record.order)}. "
            "Give that as 'order' in federation.toml."
        )
    for key, words in _SAME.items():
        if getattr(order[0].software, key) != (record.software or {}).get(key):
            raise InputError(f"Run {record.run} had other {words}. Put back what it used.")
