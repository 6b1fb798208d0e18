"""Plan an external validation, and do the runs that it still lacks.

A hospital that comes last is tested while it waits, and no stage depends on a later site. So one
run gives both the others' model there, and the model after it has joined.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import combinations
from pathlib import Path
from typing import Any

from fedsim.errors import InputError, RunError
from fedsim.fingerprints import fingerprint
from fedsim.methods.registry import method_name, method_type
from fedsim.protocol import Description
from fedsim.settings.files import flatten
from fedsim.settings.sections import Settings
from server.compare.comparison import devices_in, finish_jobs
from server.compare.design import Request, Row, design
from server.compare.jobs import plan_jobs
from server.compare.validation.record import Hospital, Repeat, Runs, derive, store
from server.compare.validation.tables import ValidationFolder
from server.embedded import Embedded
from server.planning.options import Options
from server.reporting.hospitals import ALONE
from server.reporting.reports import Report
from server.store import Workspace

_NEEDED: dict[str, tuple[object, str]] = {
    "evaluation.every": (1, "a hospital must be tested just before its turn"),
    "schedule.period": (None, "a hospital's turns would lie among those of the others"),
}


class Validation:
    def __init__(
        self,
        options: Options,
        workspace: Workspace,
        *,
        seeds: str | None = None,
        folds: int | None = None,
        devices: str = "auto",
        to: Path | None = None,
    ) -> None:
        """Refuses bad input, and starts no run. `to` is for its files, if they are wanted."""
        federation = Embedded.open(options)
        self.workspace, self.hospitals = workspace, _hospitals(federation)
        joined, alone = _rows(options, federation, seeds, folds)
        rows = [
            joined._replace(label=f"{each.name} left out", last=tuple(each.sites))
            for each in self.hospitals
        ]
        rows.append(alone._replace(label="each site alone", last=()))
        self.devices = devices_in(devices)
        (sites,) = federation.describe([(joined.runs[0], ())], self.devices[0])
        _refuse_unshared(self.hospitals, sites)
        self.jobs = plan_jobs(rows, options, federation, workspace, self.devices[0])
        self.folder = to and ValidationFolder(to, [job.subject for job in self.jobs], "test")

    def finish(self) -> Report:
        """What `fedsim validate --json` prints. Progress goes to stderr."""
        if self.folder:
            self.folder.prepare()
        finish_jobs(self.jobs, self.workspace, self.devices)
        size, repeats = len(self.hospitals) + 1, []
        for start in range(0, len(self.jobs), size):
            jobs = self.jobs[start : start + size]
            if all(job.finished for job in jobs):
                *left_out, alone = (str(job.run) for job in jobs)
                repeats.append(Repeat(seed=jobs[0].settings.seed, left_out=left_out, alone=alone))
        if not repeats:
            raise RunError(
                "No seed or fold has all of its runs, so there is no result. The errors are "
                "above. The same command tries those runs again."
            )
        failed = [job.title for job in self.jobs if not job.finished]
        runs = Runs(
            created=datetime.now(UTC), hospitals=self.hospitals, repeats=repeats, failed=failed
        )
        store(self.workspace, fingerprint([job.subject for job in self.jobs])[:16], runs)
        return derive(self.workspace, runs)


def _hospitals(federation: Embedded) -> list[Hospital]:
    """The sites of one hospital share patients and habits, so they are left out together."""
    sites = defaultdict(list)
    for site in federation.sites:
        sites[site.hospital or site.name, bool(site.hospital)].append(site.name)
    if len(sites) < 2:
        raise InputError(
            f"External validation needs two hospitals or more, and '{federation.roster.name}' has "
            f"only {next(iter(sites))[0]}. Add another hospital's folder, or test an exported "
            "model elsewhere with 'fedsim evaluate'."
        )
    names = [name for name, _ in sites]
    return [
        Hospital(name=name if own[1:] and names.count(name) == 1 else " + ".join(own), sites=own)
        for name, own in zip(names, sites.values(), strict=True)
    ]


def _refuse_unshared(hospitals: Sequence[Hospital], sites: Mapping[str, Description]) -> None:
    held = [{name for site in each.sites for name in sites[site].classes} for each in hospitals]
    if not any(one & other for one, other in combinations(held, 2)):
        raise InputError(
            "No two hospitals share a class, so the others' model could give no right answer. "
            "If they only name their classes differently, match the names in federation.toml."
        )


def _rows(
    options: Options, federation: Embedded, seeds: str | None, folds: int | None
) -> tuple[Row, Row]:
    """That of the method, and that in which each site trains alone."""
    stored, values = flatten(federation.settings), dict(options.values)
    method = values.pop("method", stored.get("method", Settings().method))
    _refuse_unfit(str(method), stored | values)
    for key, (needed, why) in _NEEDED.items():
        stored.pop(key, None)
        if values.pop(key, needed) != needed:
            raise InputError(f"External validation cannot have {key}: {why}. Leave it out.")
    request = Request(None, f"{method},{ALONE}", None, (), seeds, folds, None, validation=False)
    options = options.model_copy(update={"values": values})
    joined, alone = design(request, options, stored, len(federation.sites))
    return joined, alone


def _refuse_unfit(method: str, values: Mapping[str, Any]) -> None:
    kind = method_type(method, str(values.get("task", Settings().task)))
    if kind.told_site:
        raise InputError(
            f"The method '{method_name(method)}' has no model for a hospital that it has not met. "
            "Choose another with --method: each hospital's result alone is always shown."
        )
    if not kind.sequential or values.get("schedule") == "joint":
        cause = "the schedule joint" if kind.sequential else f"the method '{method_name(method)}'"
        raise InputError(
            f"Under {cause} all hospitals train at once, so none can be left out until the end. "
            "Choose a method and a schedule in which they take turns, such as the defaults."
        )
