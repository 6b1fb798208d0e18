"""Deployed sites, with their kits and default policy, in this process."""

import json
from functools import partial

import pytest

from server.coordination.coordinator import server_app
from server.deploy.runtime import OnGrid
from server.deploy.setup.enrolment import initialise
from server.deploy.setup.plan import Plan
from server.planning.options import Options
from server.progress import Listener
from server.reporting.reports import build_report
from server.runs.launch import Launcher
from server.store import Workspace
from server.transport.local_grid import run_locally
from sites.client import app, ledger
from sites.client.kit import account_of
from sites.client.site import release_backbone
from tests.helpers import write_site


class Hospitals(Listener):
    def __init__(self, folder, data, settings):
        self.folder, self.notes, self.client = folder / "deployment", [], app.app
        plan = Plan.of_federation(Options(data=data, values=settings))
        self.kits = initialise(self.folder, plan, "localhost:1", 2, with_keys=False)
        self.workspace = Workspace(folder / "workspace")
        self.launcher = Launcher(self.workspace, "auto", self, partial(OnGrid.open, self._drive))

    def note(self, text):
        self.notes.append(text)

    def options(self, settings=None):
        return Options(superlink=str(self.folder), values=settings or {})

    def run(self, settings=None):
        return self.report(self.launcher.start(self.options(settings)))

    def resume(self):
        return self.report(self.launcher.resume(None, Options()))

    def report(self, run):
        return json.loads(json.dumps(build_report(self.workspace, run)))

    def sent(self, site, kind=None):
        return [entry for entry in ledger.read(self.kits[site]) if kind in (None, entry.kind)]

    def spent(self):
        return {site: round(account_of(kit).spent(), 6) for site, kit in self.kits.items()}

    def _drive(self, *run):
        nodes = {site: {"kit": str(kit), "device": "cpu"} for site, kit in self.kits.items()}
        run_locally(server_app(*run), lambda *asked: self.client(*asked), nodes)


@pytest.fixture(scope="session")
def crowd(tmp_path_factory):
    """Three sites with enough patients for noise."""
    folder = tmp_path_factory.mktemp("crowd")
    write_site(folder / "north", {"red": 45, "green": 45}, "2015-03-17", border=0, sex="F")
    write_site(folder / "east", {"green": 45, "blue": 45}, "2019-05-23", border=128, sex="Zq7")
    write_site(folder / "central", {"red": 45, "blue": 45}, "2022-01-31", border=255, sex="M")
    return folder


@pytest.fixture
def deploy(tmp_path, crowd, tiny, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("FEDSIM_CACHE", str(tmp_path_factory.getbasetemp() / "crowd-cache"))
    yield lambda settings=None, data=crowd: Hospitals(tmp_path, data, tiny | (settings or {}))
    release_backbone()
