"""A server and three hospitals as real processes, whose data holds a marker to search for."""

import csv
import itertools
import json
import threading
import tomllib
from contextlib import contextmanager, suppress
from datetime import date

import numpy as np
import pydicom
import tomli_w
from flwr.proto.fleet_pb2 import PullMessagesRequest
from flwr.proto.node_pb2 import Node
from PIL import Image

from fedsim.hosting import keys
from server.deploy.link.control import Control, ControlError
from server.deploy.setup.deployment import Deployment
from server.deploy.setup.enrolment import add_site
from sites.client import ledger
from sites.demos.writing import write_capture
from tests.helpers import EXACT, free_port, loosen, set_flags, write_federation, write_table
from tests.server.deploy.programs import Program, Proxy, Tap, wait_for
from tests.sites.client.asking import configure

MARKER = "Zq7Marker"
SITES = ("central", "east", "north")


def plant_markers(site):
    """In every file name and patient id, and in the tags of DICOM files."""
    with (site / "labels.csv").open(encoding="utf-8") as table:
        rows = list(csv.DictReader(table))
    for number, row in enumerate(rows):
        picture = np.asarray(Image.open(site / row["file"]))
        (site / row["file"]).unlink()
        row["file"], row["patient_id"] = f"images/{MARKER}{number}.dcm", f"{MARKER}-{number}"
        write_capture(site / row["file"], picture, "RGB", row["patient_id"], date(2020, 1, 1))
        scan = pydicom.dcmread(site / row["file"])
        scan.PatientName = scan.InstitutionName = scan.SeriesDescription = MARKER
        scan.AccessionNumber = MARKER
        scan.save_as(site / row["file"])
    write_table(site / "labels.csv", rows)


class Cluster:
    def __init__(self, folder, settings):
        self.folder, self.deployment = folder, folder / "deployment"
        self.data = write_federation(folder / "trio")
        for site in SITES:
            plant_markers(self.data / site)
        self.programs, self._numbers = [], itertools.count()
        self.tap, self.port, self.settings = Tap(), free_port(), settings
        self.proxy = Proxy(self.tap.port)

    def start(self):
        self.fedsim(
            *(
                "deploy",
                "init",
                self.deployment,
                "--data",
                self.data,
                *set_flags(self.settings | EXACT),
            ),
            *("--address", f"localhost:{self.tap.port}", "--control-port", free_port()),
        ).wait()
        for site in SITES:
            configure(self.kit(site), loosen)
            (self.folder / "site.pub").write_text(keys.create_key(self.kit(site) / "site.key"))
            add_site(Deployment(self.deployment), site, self.folder / "site.pub", with_key=False)
        self.tap.forward(self.deployment, self.port)
        self.server = self.fedsim(
            "deploy", "serve", self.deployment, "--listen", f"127.0.0.1:{self.port}"
        )
        self.server.wait_to_say("Ready")
        proxies = {"central": {"HTTPS_PROXY": self.proxy.url, "HTTP_PROXY": self.proxy.url}}
        self.sites = {
            site: self.fedsim(
                "site", "serve", self.kit(site), "--device", "cpu", **proxies.get(site, {})
            )
            for site in SITES
        }
        self.control = Control.of(Deployment(self.deployment))

    def restore(self):
        """Start again what a test has stopped, and let what it left running come to an end."""
        if self.server.process.poll() is not None:
            times = self.server.err.count("Ready")
            self.server.start()
            self.server.wait_to_say("Ready", times + 1)
        for site in self.sites.values():
            if site.process.poll() is not None:
                site.start()
        wait_for(self._has_joined, "all sites to join")
        wait_for(self._is_idle, "the work of an earlier run to end")

    def program(self, *arguments, **environment):
        folder = self.folder / f"{next(self._numbers)}-{arguments[1]}"
        self.programs.append(Program(folder, *arguments, **environment))
        return self.programs[-1]

    def fedsim(self, *arguments, **environment):
        return self.program("fedsim", *arguments, **environment)

    def run(self, workspace, *arguments):
        place = [] if "--resume" in arguments else ["--superlink", self.deployment]
        return self.fedsim("run", *place, "--workspace", workspace, "--json", *arguments)

    def kit(self, site):
        return self.deployment / "kits" / site

    def sent(self, site, run=None):
        return [entry for entry in ledger.read(self.kit(site)) if run in (None, entry.run)]

    def online(self):
        return sorted(node.site for node in self.control.nodes() if node.online)

    def _has_joined(self):
        """The server may still hold the place of one that has stopped, so each must say so too."""
        started = all((self.kit(site) / "state" / "alive").exists() for site in SITES)
        with suppress(ControlError):  # Its SuperLink is being replaced.
            return started and self.online() == list(SITES)

    def _is_idle(self):
        """No ServerApp holds a token, and no site has forked a worker."""
        working = any(len(site.family("forkserver")) > 1 for site in self.sites.values())
        return not (working or any(self.deployment.glob("state/task-*")))

    def await_poll(self, site):
        """Only then does a site surely know that it has joined."""
        (number,) = (node.id for node in self.control.nodes() if node.site == site)
        poll = PullMessagesRequest(node=Node(node_id=number)).SerializeToString()
        heard = threading.Event()
        self.tap.swallow = lambda piece: poll in piece and heard.set()
        wait_for(heard.is_set, f"{site} to ask for a message")

    def status(self):
        shown = self.fedsim("deploy", "status", self.deployment, "--json").wait().out
        return json.loads(shown)["sites"]

    @contextmanager
    def configured(self, site, change):
        """A site reads its file anew for each message."""
        path = self.kit(site) / "site.toml"
        original = path.read_text(encoding="utf-8")
        change(table := tomllib.loads(original))
        path.write_text(tomli_w.dumps(table), encoding="utf-8")
        try:
            yield
        finally:
            path.write_text(original, encoding="utf-8")

    def seen_by_the_server(self, workspace):
        """What sites sent, and every log, database and other file on the server's side."""
        places = [p.folder for p in self.programs if not p.folder.name.endswith("site")]
        places += [workspace, self.deployment / "state"]
        files = [path for place in places for path in place.rglob("*") if path.is_file()]
        return b"".join([*self.tap.streams, *(path.read_bytes() for path in files)])
