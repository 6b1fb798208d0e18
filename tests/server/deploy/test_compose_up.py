"""The repository's compose.yaml, built and run on a real Docker engine."""

import json
import secrets
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import huggingface_hub
import pytest

from fedsim.settings.sections import BackboneSettings
from server.deploy.setup.deployment import CONTROL_PORT
from sites.demos.hospitals import HOSPITALS
from tests.helpers import ROOT, set_flags, write_site

pytestmark = [pytest.mark.compose, pytest.mark.timeout(3600)]

GIGABYTE = 10**9


def docker(*arguments):
    done = subprocess.run(
        ["docker", *map(str, arguments)], cwd=ROOT, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@contextmanager
def project(*options):
    name = f"fedsim-test-{secrets.token_hex(3)}"

    def run(*arguments):
        return docker("compose", "--project-name", name, *options, *arguments)

    try:
        yield run
    finally:
        print(run("logs", "--tail", "30"))
        run("down", "--volumes")


@pytest.fixture
def compose():
    with project() as run:
        yield run


def inspect(compose, *services):
    return json.loads(docker("inspect", *compose("ps", "--all", "--quiet", *services).split()))


def reuse_downloaded_weights(compose):
    """If this machine has them. `prepare` then needs no connection."""
    found = huggingface_hub.try_to_load_from_cache(BackboneSettings().name, "model.safetensors")
    if isinstance(found, str):
        model = Path(found).parents[2]
        compose(
            *("run", "--rm", "--no-deps", "--volume", f"{model}:/given/{model.name}:ro"),
            *("prepare", "cp", "-r", f"/given/{model.name}", "/weights"),
        )


def memory(compose):
    """Bytes that the containers' processes hold, counting shared pages once."""
    containers = compose("ps", "--quiet").split()
    total = 0
    for container in containers:
        listing = subprocess.run(["docker", "top", container], capture_output=True, text=True)
        for line in listing.stdout.splitlines()[1:]:
            with suppress(OSError, IndexError):  # Just ended, or the engine is on another machine.
                figures = Path(f"/proc/{line.split()[1]}/smaps_rollup").read_text()
                total += 1024 * int(figures.split("Pss:")[1].split()[0])
    return total


def follow(compose, until=None):
    """Wait for the run to end, or to say `until`. Returns the most memory seen."""
    peak = 0
    while inspect(compose, "run")[0]["State"]["Running"]:
        if until and until in compose("logs", "run"):
            break
        peak = max(peak, memory(compose))
        time.sleep(2)
    return peak


def test_up_runs_seven_hospitals_resumes_and_does_not_repeat(compose):
    docker("image", "rm", "--force", "--no-prune", "fedsim-image")  # As on a fresh clone.
    compose("up", "--no-start")
    reuse_downloaded_weights(compose)
    started = time.monotonic()
    compose("up", "--detach")
    peak = follow(compose, until="Stage 2 of 7, Brindlewick: testing")
    compose("kill")

    compose("up", "--detach")
    peak = max(peak, follow(compose))
    print(f"{time.monotonic() - started:.0f} s, at most {peak / GIGABYTE:.1f} GB")
    assert inspect(compose, "run")[0]["State"]["ExitCode"] == 0
    report = json.loads(compose("exec", "-T", "dashboard", "fedsim", "report", "--json"))
    print(report["summary"])
    assert report["status"] == "finished"
    assert report["order"] == [hospital.name for hospital in HOSPITALS]
    assert report["summary"]["final_accuracy"] > report["summary"]["majority_accuracy"] + 0.2
    assert compose("logs", "run").count("Stage 1 of 7, Larkmoor: round 1 ") == 1

    health = httpx.get("http://127.0.0.1:8501/_stcore/health", trust_env=False)
    assert health.status_code == 200
    for container in inspect(compose):
        service = container["Config"]["Labels"]["com.docker.compose.service"]
        assert container["Config"]["User"] in ("fedsim", "postgres")
        assert bool(container["HostConfig"]["PortBindings"]) == (service == "dashboard")
        if service in ("prepare", "run"):
            continue
        assert container["State"]["Health"]["Status"] == "healthy", service
        data = [(m["Name"], m["RW"]) for m in container["Mounts"] if m["Name"].endswith(".data")]
        own = f"{container['Config']['Labels']['com.docker.compose.project']}_{service}.data"
        assert data == ([(own, False)] if service.startswith("hospital-") else [])
    knock = "import socket; print(socket.socket().connect_ex(('superlink', {})) == 0)"
    for port, is_open in ((8443, "True"), (CONTROL_PORT, "False")):
        answer = compose("exec", "-T", "hospital-larkmoor", "python", "-c", knock.format(port))
        assert answer.strip() == is_open

    compose("up", "--detach")
    follow(compose)
    assert "is finished already" in compose("logs", "run")
    assert len(json.loads(compose("exec", "-T", "dashboard", "fedsim", "runs", "--json"))) == 1
    if not peak:
        pytest.skip("All else passed, but only root on the engine's machine can measure memory.")
    assert GIGABYTE < peak < 8 * GIGABYTE


def test_a_users_own_federation_runs_and_runs_anew_with_other_settings(command, tiny, tmp_path):
    data, file = tmp_path / "mine", tmp_path / "fedsim-compose" / "compose.yaml"
    write_site(data / "St. Mary's $1", {"red": 12, "green": 10}, "2015")
    write_site(data / "east", {"green": 10, "blue": 10}, "2019")
    weights = shutil.copytree(tiny["backbone.name"], tmp_path / "weights")
    for path in (weights, *weights.iterdir()):
        path.chmod(0o755)  # If root runs this test, the containers are another user.
    with project("--file", file) as compose:
        for seed in (0, 1):
            settings = tiny | {"backbone.name": str(weights), "train.epochs": 1, "seed": seed}
            settings["privacy.epsilon"] = 8 - 3 * seed
            assert command("deploy", "compose", data, *set_flags(settings)).code == 0
            compose("up", "--detach", "--build")
            follow(compose)
            report = json.loads(compose("exec", "-T", "dashboard", "fedsim", "report", "--json"))
            assert (report["status"], report["seed"]) == ("finished", seed)
            assert report["order"] == ["St. Mary's $1", "east"]
        another = ("fedsim", "run", "--superlink", "/server", "--seed", "2", "--json")
        report = json.loads(compose("exec", "-T", "superlink", *another))
        assert (report["status"], report["seed"]) == ("finished", 2)
        ledger = compose("exec", "-T", "hospital-east", "fedsim", "site", "ledger", "/kit")
        assert report["run"] in ledger
