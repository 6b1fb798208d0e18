"""Match the runs that a comparison needs with those that the workspace has already."""

from collections.abc import Sequence
from dataclasses import dataclass

import fedsim
from fedsim.config import Settings
from fedsim.fingerprints import fingerprint
from fedsim.methods import method_fingerprint
from fedsim.overrides import flatten
from server.compare.design import Row
from server.embedded import Embedded
from server.options import Options
from server.plan import Plan
from server.store.tables import Run
from server.store.workspace import Workspace


@dataclass
class Job:
    row: str
    settings: Settings
    options: Options
    run: str | None
    """One with these very settings and data, if there is any."""
    finished: bool

    @property
    def title(self) -> str:
        split = self.settings.split
        return f"{self.row}, seed {self.settings.seed}" + (
            f", fold {split.fold}" if split.folds else ""
        )


def plan_jobs(
    rows: Sequence[Row], options: Options, federation: Embedded, workspace: Workspace, device: str
) -> list[Job]:
    """Seed by seed, so that a comparison which is stopped has whole pairs."""
    candidates: dict[str, list[str]] = {}
    for run_id, stored in workspace.settings_of_runs().items():
        candidates.setdefault(fingerprint(stored), []).append(run_id)
    splits: dict[str, dict[str, str]] = {}

    def data_now(settings: Settings) -> dict[str, str]:
        image = settings.image.model_dump() if settings.skip_bad_files else None
        key = fingerprint(settings.task, settings.split.model_dump(), settings.split_seed, image)
        if key not in splits:
            splits[key] = federation.fingerprints(settings)
        return splits[key]

    def serves(run: Run, settings: Settings) -> bool:
        if run.version != fedsim.__version__ or run.parent or run.gaps:
            return False
        own, sites = Options.model_validate(run.options), Plan.of(run).sites
        places = all(getattr(own, key) == getattr(options, key) for key in ("data", "demo"))
        if not (places and run.federation == federation.roster.model_dump()):
            return False
        code = method_fingerprint(settings.method)
        return not sites or (
            all(site.software.method == code for site in sites.values())
            and {name: site.data for name, site in sites.items()} == data_now(settings)
        )

    jobs = []
    for repeat in range(len(rows[0].runs)):
        for row in rows:
            settings = row.runs[repeat]
            record = settings.model_dump(mode="json")
            runs = map(workspace.load, reversed(candidates.get(fingerprint(record), [])))
            usable = (run for run in runs if serves(run, settings))
            best = max(usable, key=lambda run: run.status == "finished", default=None)
            own = options.model_copy(update={"values": flatten(record), "preset": None})
            finished = best is not None and best.status == "finished"
            jobs.append(Job(row.label, settings, own, best.id if best else None, finished))
    return jobs
