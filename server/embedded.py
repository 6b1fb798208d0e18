"""The embedded runtime: this process plays the server and every site.

It is the one part of the server that may import `sites`. The two still meet only in messages.
"""

import shutil
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedsim.config import Settings
from fedsim.errors import FedsimError, InputError, RunError
from fedsim.methods import method_type
from server.progress import Listener
from server.schedules import Roster
from server.store.workspace import Workspace
from sites.cache_folder import cache_folder
from sites.datasets.demos import DEFAULT_DEMO, demo_folder
from sites.federation import SiteSpec, read_federation


@dataclass(frozen=True)
class Embedded:
    sites: list[SiteSpec]
    settings: dict[str, Any]
    """Those of federation.toml."""
    roster: Roster
    cache: Path
    device: str

    @classmethod
    def open(
        cls, data: Path | None, demo: str | None, cache: Path | None, device: str
    ) -> "Embedded":
        """The federation in `data`, or else a demo, which is generated if need be."""
        cache = cache_folder(cache)
        if data is None:
            demo = demo or DEFAULT_DEMO
        federation = read_federation(data or demo_folder(str(demo), cache))
        roster = Roster(
            name=federation.name,
            sites=[site.name for site in federation.sites],
            ordered=federation.ordered,
            synthetic=federation.synthetic,
            folder=str(data.expanduser().resolve()) if data else None,
            demo=demo,
        )
        return cls(federation.sites, federation.settings, roster, cache, device)

    def only(self, names: list[str]) -> "Embedded":
        """Without the sites that were added to the folder after a run began."""
        return replace(self, sites=[site for site in self.sites if site.name in names])

    def run(
        self, workspace: Workspace, run_id: str, settings: Settings, listener: Listener
    ) -> None:
        """The sites' own messages come as notes on the server's error: shown, but never stored."""
        from server.app import create_app as create_server
        from server.local_grid import run_locally
        from sites.app import create_app as create_client
        from sites.site import shared_backbone

        errors: dict[str, Exception] = {}
        nodes: dict[str, Any] = {
            site.name: {
                "site": site.model_dump_json(),
                "cache": str(self.cache),
                "device": self.device,
            }
            for site in self.sites
        }
        config: dict[str, Any] = {"workspace": str(workspace.folder), "run": run_id}
        try:
            listener.working("Loading the backbone")
            # Every site would refuse a bad backbone or setting alike. Say it once, and first.
            backbone = shared_backbone(settings.backbone, settings.image.size, self.device)
            method_type(settings.method)(settings, backbone.shape)
            run_locally(create_server(listener), create_client(errors.__setitem__), nodes, config)
        except FedsimError as error:
            for _, cause in sorted(errors.items()):
                if isinstance(cause, InputError):
                    error.add_note(str(cause))
                elif not isinstance(cause, RunError | FloatingPointError):
                    error.add_note("".join(traceback.format_exception(cause)))
            raise
        finally:
            shared_backbone.cache_clear()

    def forget(self, run_id: str) -> None:
        """Remove what the sites kept for a run that will never go on."""
        shutil.rmtree(self.cache / "runs" / run_id, ignore_errors=True)
