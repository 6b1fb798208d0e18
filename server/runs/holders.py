"""Which runs and exports still hold the patients whom a later run has erased."""

from pathlib import Path

from server.embedded import has_erased
from server.planning.change import change_of
from server.planning.options import Options
from server.planning.plan import Plan
from server.store import Workspace
from server.store.exports import exports_of
from server.store.tables import Run


def holders_of(workspace: Workspace, run: Run, cache: Path | None) -> tuple[list[str], list[Path]]:
    """A simulation asks the sites' cache. A deployed server knows no more than which runs have
    such a site, and so names all of those that have not carried out as many erasures.
    """
    sites = {name: Plan.of(run).sites[name] for name in change_of(run).erased}
    own = Options.model_validate(run.options)
    runs, clean = [], {run.id}
    for other in map(workspace.load, workspace.run_ids()):
        told, traces = Plan.of(other).sites, change_of(other).traces if other.change else {}
        counts = {name: len(told[name].erased) for name in sites.keys() & told.keys()}
        if own.superlink:
            done = other.origin == run.origin and all(
                n >= len(sites[s].erased) for s, n in counts.items()
            )
            holds = bool(counts) and not done
        else:
            holds = has_erased(other.id, counts, cache or own.cache)
        if other.id != run.id and (holds or sites.keys() & traces.keys() - told.keys()):
            runs.append(other.id)
        else:
            clean.add(other.id)
    exports = [
        each.folder
        for each in exports_of(workspace)
        if each.run not in clean and (each.run in runs or sites.keys() & {*each.sites})
    ]
    return runs, exports
