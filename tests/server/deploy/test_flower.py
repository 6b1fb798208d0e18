"""The project as a plain Flower app, on Flower's own programs and with no keys."""

import json
import sys

import pytest

import fedsim
from server.store.workspace import Workspace
from tests.helpers import EXACT, ROOT, alike, free_port, loosen, write_site
from tests.server.deploy.programs import Program, wait_for
from tests.sites.client.asking import configure

pytestmark = [
    pytest.mark.processes,
    pytest.mark.timeout(900),
    pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc"),
]


@pytest.fixture
def start(tmp_path):
    programs = []

    def run(*arguments, **environment):
        programs.append(Program(tmp_path.resolve() / f"{len(programs)}", *arguments, **environment))
        return programs[-1]

    yield run
    for program in programs:
        program.kill_all()


def test_flwr_run_begins_a_run_that_superlink_finishes(start, command, tiny, workspace, tmp_path):
    data, home, port = tmp_path / "solo", tmp_path / "home", free_port()
    write_site(data / "north", {"red": 12, "green": 10})
    settings = tiny | EXACT | {"train.epochs": 1}
    (data / "federation.toml").write_text(
        "[settings]\n" + "".join(f"{key} = {json.dumps(v)}\n" for key, v in settings.items())
    )
    command("deploy", "init", "kits", "--data", data, "--address", "localhost:1")
    configure(tmp_path / "kits/kits/north", loosen)
    home.mkdir()
    (home / "config.toml").write_text(
        f'[superlink]\ndefault = "test"\n[superlink.test]\naddress = "127.0.0.1:{port}"\n'
        "insecure = true\n"
    )
    superlink = start("flower-superlink", "--insecure", "--port", port)
    wait_for(lambda: "running on" in superlink.out, "the SuperLink to listen")
    start(
        *("flower-supernode", "--insecure", "--superlink", f"127.0.0.1:{port}"),
        *("--port", free_port(), "--node-config", f'kit="{tmp_path}/kits/kits/north" device="cpu"'),
    )

    config = f'data="{data}" workspace="{workspace}"'
    submitted = start("flwr", "run", ROOT, "-c", config, "--format", "json", FLWR_HOME=home)
    flower_run, store = json.loads(submitted.wait().out)["run-id"], Workspace(workspace)
    wait_for(lambda: store.run_ids() and store.load(store.find(None)).rounds, "the first round")
    start("flwr", "stop", flower_run, FLWR_HOME=home).wait()
    wait_for(lambda: store.status(store.load(store.find(None))) != "running", "the run to stop")

    resumed = start(
        *("fedsim", "run", "--resume", "--superlink", f"127.0.0.1:{port}"),
        *("--workspace", workspace, "--json"),
    )
    deployed = alike(json.loads(resumed.wait().out), workspace)
    assert ": testing" in resumed.err
    assert deployed == alike(fedsim.simulate(data, device="cpu"), workspace)
