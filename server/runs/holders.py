"""Which runs and exports still hold patients whom sites have erased."""

from collections.abc import Collection
from pathlib import Path

from server.embedded import has_erased, taught_by_erased
from server.planning.change import change_of
from server.planning.options import Options
from server.planning.plan import Plan
from server.store import Workspace
from server.store.exports import exports_of
from server.store.tables import Run


def caches_of(workspace: Workspace, site: str) -> set[Path | None]:
    """Those of the workspace's simulations with a site of this name. None is the default one."""
    runs = (run for run in map(workspace.load, workspace.run_ids()) if site in Plan.of(run).sites)
    options = (Options.model_validate(run.options) for run in runs)
    return {each.cache for each in options if not each.superlink}


def erased_since(run: Run) -> list[str]:
    """The sites of an exact simulation that have erased a patient whom its model still holds."""
    options = Options.model_validate(run.options)
    if options.superlink or run.settings.get("privacy", {}).get("epsilon") is not None:
        return []
    sites = Plan.of(run).sites
    return [n for n in sites if taught_by_erased(run.id, n, len(sites[n].erased), options.cache)]


def holders_of(
    workspace: Workspace, clean: Run, sites: Collection[str], cache: Path | None
) -> tuple[list[str], list[Path]]:
    """Of the patients who were erased at these sites, as `clean` has carried out.

    A simulation asks the sites' cache. A deployed server cannot, so it names every run with such
    a site that has not carried out the same erasures. An export whose run is deleted is named too.
    """
    done, runs = Plan.of(clean).sites, []
    for run in map(workspace.load, known := workspace.run_ids()):
        told, options = Plan.of(run).sites, Options.model_validate(run.options)
        counts = {name: len(told[name].erased) for name in sites if name in told}
        if options.superlink:
            kin = run.origin == clean.origin
            holds = any(not (kin and n >= len(done[s].erased)) for s, n in counts.items())
        else:
            holds = has_erased(run.id, counts, [cache, options.cache])
        inherited = change_of(run).traces.keys() if run.change else set()
        runs += [run.id] * (holds or not inherited.isdisjoint(sites))
    exports = [
        each.folder
        for each in exports_of(workspace)
        if each.run in runs or (each.run not in known and {*sites} & {*each.sites})
    ]
    return runs, exports
