"""The embedded runtime: this process plays the server and every site.

It is the one part of the server that may import `sites`. The two still meet only in messages.
"""

import shutil
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from fedsim.config import Settings
from fedsim.errors import FedsimError, InputError, RunError, first_few
from fedsim.methods import build_method, method_type
from server.options import Options
from server.progress import Listener
from server.schedules import Roster
from server.store.workspace import Workspace
from sites.cache_folder import cache_folder
from sites.datasets.demos import demo_folder
from sites.federation import SiteSpec, read_federation


@dataclass(frozen=True)
class Embedded:
    sites: list[SiteSpec]
    settings: dict[str, Any]
    """Those of federation.toml."""
    roster: Roster
    cache: Path

    @classmethod
    def open(cls, options: Options) -> Self:
        """The federation in the data folder, or else a demo, which is generated if need be."""
        cache = cache_folder(options.cache)
        folder = options.data or demo_folder(str(options.demo), cache)
        federation = read_federation(folder, options.guests)
        roster = Roster(
            name=federation.name,
            sites=[site.name for site in federation.sites],
            ordered=federation.ordered,
            synthetic=federation.synthetic,
        )
        return cls(federation.sites, federation.settings, roster, cache)

    def only(self, names: list[str]) -> Self:
        """Without the sites that were added to the folder after a run began."""
        if missing := [name for name in names if name not in self.roster.sites]:
            raise InputError(
                f"The federation '{self.roster.name}' lacks {first_few(missing)} of this run's "
                "sites. Put them back, or give the run's own folder with --data."
            )
        return replace(self, sites=[site for site in self.sites if site.name in names])

    def fingerprints(self, settings: Settings) -> dict[str, str]:
        """What each site would now give as `Description.data`."""
        from sites.manifest import build_manifest

        # Only decoding tells which files a run would skip.
        known = None if settings.skip_bad_files else False
        return {
            site.name: build_manifest(site, settings, lambda _: known).fingerprint()
            for site in self.sites
        }

    def files_outside(self, settings: Settings) -> dict[str, Path]:
        """For each site that has any: one of its files that does not lie in its own folder."""
        from sites.survey import survey

        found = {}
        for site in self.sites:
            for case in survey(site, settings.task).cases:
                for name in filter(None, (*(case.parts or [case.file]), case.mask)):
                    if not (path := (site.path / name).resolve()).is_relative_to(site.path):
                        found[site.name] = path
        return found

    def run(
        self, workspace: Workspace, run_id: str, settings: Settings, device: str, listener: Listener
    ) -> None:
        """The sites' own messages come as notes on the server's error: shown, but never stored."""
        listener.working("Loading the backbone")
        from server.app import create_app as create_server
        from server.local_grid import run_locally
        from sites.app import create_app as create_client
        from sites.site import release_backbone, shared_backbone, shared_clip

        errors: dict[str, Exception] = {}
        sites = self.sites
        if method_type(settings.method, settings.task).pools:
            sites = [
                site.model_copy(update={"peers": [peer for peer in sites if peer is not site]})
                for site in sites
            ]
        nodes: dict[str, Any] = {
            site.name: {"site": site.model_dump_json(), "cache": str(self.cache), "device": device}
            for site in sites
        }
        config: dict[str, Any] = {"workspace": str(workspace.folder), "run": run_id}
        try:
            # Every site would refuse a bad backbone or setting alike. Say it once, and first.
            build_method(settings, shared_backbone(settings, device).shape)
            shared_clip(settings, device)
            run_locally(create_server(listener), create_client(errors.__setitem__), nodes, config)
        except FedsimError as error:
            for _, cause in sorted(errors.items()):
                if isinstance(cause, InputError):
                    error.add_note(str(cause))
                elif not isinstance(cause, RunError | FloatingPointError | MemoryError):
                    error.add_note("".join(traceback.format_exception(cause)))
            raise
        finally:
            release_backbone()


def forget_run(run_id: str, cache: Path | None) -> None:
    """Remove what the sites kept for a run that will never go on."""
    with suppress(InputError):
        shutil.rmtree(cache_folder(cache) / "runs" / run_id, ignore_errors=True)
