"""Three hospitals and their server, as real processes with TLS and keys."""

import json
import os
import shutil
import signal
import ssl
import sys
import threading
import time
import tomllib
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import httpx
import pytest
import tomli_w
from fastapi.routing import iter_route_contexts
from filelock import FileLock
from flwr.superlink.main import create_app
from safetensors.torch import load_file, save_file

import fedsim
from server.deploy.link.control import Control, ControlError
from server.reporting.reports import build_report
from server.store.workspace import Workspace
from tests.helpers import ROOT, alike, for_method, outcome, set_flags
from tests.server.deploy.cluster import MARKER, SITES, Cluster
from tests.server.deploy.programs import PATIENCE, wait_for
from tests.server.runs.clinic import add, model_of

pytestmark = [
    pytest.mark.processes,
    pytest.mark.timeout(900),
    pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc"),
]


@pytest.fixture(scope="module")
def _cluster(tmp_path_factory, tiny):
    cluster = Cluster(tmp_path_factory.mktemp("cluster").resolve(), tiny | {"train.epochs": 2})
    try:
        cluster.start()
        yield cluster
    finally:
        for program in cluster.programs:
            program.kill_all()
        cluster.tap.close()
        cluster.proxy.close()


@pytest.fixture
def cluster(_cluster):
    _cluster.restore()
    earlier = len(_cluster.programs)
    yield _cluster
    _cluster.tap.swallow = lambda _: False
    _cluster.tap.swallowed.clear()
    _cluster.tap.cut, _cluster.tap.down = lambda *_: False, lambda: False
    for program in _cluster.programs[earlier:]:  # A failed test's run must not spoil the next.
        program.kill_all()


@pytest.fixture(scope="module")
def embedded(_cluster):
    workspace = _cluster.folder / "embedded"
    report = fedsim.simulate(
        _cluster.data,
        settings=_cluster.settings,
        device="cpu",
        workspace=workspace,
        cache=_cluster.folder / "embedded-cache",
    )
    return alike(report, workspace)


def finished(run, workspace):
    return alike(json.loads(run.wait().out), workspace)


def test_a_dry_run_shows_what_would_leave_and_sends_none_of_it(cluster):
    cluster.await_poll("north")
    cluster.sites["north"].stop()
    before = len(cluster.tap.streams), cluster.sent("north")
    shown = cluster.fedsim("site", "serve", cluster.kit("north"), "--dry-run").wait().out
    assert "knows this site's key" in shown
    assert 'site: "north"' in shown
    assert "router.scatter [" in shown
    assert cluster.sent("north") == before[1]
    assert not any(b"push-" in stream for stream in cluster.tap.streams[before[0] :])


def test_a_site_that_is_stopped_while_it_joins_signs_off(cluster):
    def stop_north(piece):
        if b"/activate-node" in piece:
            north.process.terminate()
            time.sleep(1)

    north = cluster.sites["north"]
    north.stop()
    cluster.tap.swallow, before = stop_north, len(cluster.tap.streams)
    north.start()
    north.wait(130)
    assert b"/deactivate-node" in b"".join(cluster.tap.streams[before:])
    assert cluster.online() == ["central", "east"]


def test_a_site_that_could_not_sign_off_starts_again_at_once(cluster):
    north, logged = cluster.sites["north"], len(cluster.server.err)
    cluster.await_poll("north")
    cluster.tap.swallow = lambda piece: b"/deactivate-node" in piece
    north.stop()
    assert "north" in cluster.online()
    cluster.tap.swallow, before = lambda _: False, len(north.err)
    north.start()
    wait_for(lambda: "Joining" in north.err[before:], "north to join")
    assert "with this key already" not in north.err[before:]
    assert "could not be deactivated" not in cluster.server.err[logged:]


def test_the_result_is_the_embedded_one_and_no_marker_reaches_the_server(
    cluster, embedded, workspace
):
    run = cluster.run(workspace)
    assert finished(run, workspace) == embedded
    assert "Stage 3 of 3, central: round 2 of 2" in run.err

    seen = cluster.seen_by_the_server(workspace)
    assert MARKER.lower().encode() not in seen.lower()
    record = Workspace(workspace).load(json.loads(run.out)["run"])
    for site in SITES:
        # The search could have found it: the site has the marker, and the tap has its messages.
        cached = b"".join(p.read_bytes() for p in cluster.sites[site].folder.rglob("manifest.json"))
        assert MARKER.encode() in cached
        sent = cluster.sent(site, record.id)
        assert sent[0].header["data"].encode() in b"".join(cluster.tap.streams)
        assert [e.bytes for e in sent if e.kind == "train.round"] == [
            row.reply_bytes for row in record.rounds if row.site == site
        ]
        assert [e.header for e in sent if e.kind == "evaluate.test"] == [
            row.counts for row in record.metrics if row.site == site
        ]


def test_a_site_joins_a_finished_run(cluster, command, workspace):
    settings, cache = for_method(cluster.settings, "simplecil"), workspace.with_name("simulated")
    fedsim.simulate(cluster.data, settings=settings, method="simplecil", device="cpu", cache=cache)
    pair = outcome(json.loads(command("withdraw", "central", "--json").out), workspace)
    assert command("withdraw", "east").code == 0
    places = "--superlink", cluster.deployment, "--workspace", workspace
    joined = cluster.fedsim("join", "east", *places, "--json")
    report, model = finished(joined, workspace)
    assert (report["stages"], model) == (pair[0]["stages"], pair[1])
    run = json.loads(joined.out)["run"]
    kinds = {site: {entry.kind for entry in cluster.sent(site, run)} for site in SITES}
    assert [site for site in SITES if "train.round" in kinds[site]] == ["east"]
    assert not kinds["central"]


def test_a_killed_update_resumes_to_the_embedded_result(cluster, command, workspace):
    settings, cache = for_method(cluster.settings, "simplecil"), workspace.with_name("simulated")
    north, places = cluster.data / "north", ("--superlink", cluster.deployment)
    table, apart = (north / "labels.csv").read_bytes(), workspace.with_name("apart")
    fedsim.simulate(cluster.data, settings=settings, method="simplecil", device="cpu", cache=cache)
    parent = Workspace(workspace).find(None)
    shutil.copytree(workspace, apart)
    # The nodes get their lists of cases from a run that teaches nothing new.
    cluster.fedsim("score", "--set", "positive=red", *places, "--workspace", apart).wait()
    new = add(north, {"red": 10, "green": 10}, patient=MARKER + "{label}{index}")
    try:
        embedded = json.loads(command("update", parent, "--set", "positive=red", "--json").out)
        killed = cluster.fedsim("update", "--workspace", apart)
        killed.wait_to_say("20 new")
        killed.kill_all()
        deployed = json.loads(cluster.run(apart, "--resume").wait().out)
    finally:
        (north / "labels.csv").write_bytes(table)
        for row in new:
            (north / row["file"]).unlink()
    assert deployed["change"] == embedded["change"]
    assert deployed["details"] == embedded["details"]
    assert model_of(apart, deployed) == model_of(workspace, embedded)
    assert MARKER.encode() not in b"".join(cluster.tap.streams)


def test_an_error_about_a_file_names_it_only_at_the_site(cluster, workspace):
    scan = cluster.data / "east" / "images" / f"{MARKER}3.dcm"
    whole = scan.read_bytes()
    scan.write_bytes(whole[:-500])
    try:
        run = cluster.run(workspace).wait(2)
    finally:
        scan.write_bytes(whole)
    assert "Site 'east' found a problem in its input" in run.err
    assert "its own log has the details" in run.err
    assert scan.name in cluster.sites["east"].err
    assert cluster.sent("east")[-1].header == {"site": "east", "code": "bad_input", "count": 1}
    assert MARKER.encode() not in cluster.seen_by_the_server(workspace)


def stopped(cluster, workspace):
    wait_for(lambda: not cluster.server.family("flwr_serverapp"), "the ServerApp to end", 60)
    return build_report(Workspace(workspace))["status"]


def assert_no_secret_shows(cluster):
    """During a run. Every user can read a command line."""
    state = cluster.deployment / "state"
    (token,) = state.glob("task-*")
    shown = b"".join(Path(f"/proc/{n}/cmdline").read_bytes() for n in cluster.server.family())
    for secret in (token, state / "credential", state / "credentials.yaml"):
        assert secret.stat().st_mode & 0o077 == 0
        assert secret.read_bytes() not in shown


def test_a_killed_run_hospital_and_superlink_change_nothing(cluster, embedded, workspace):
    def has_answered(site, stage, number):
        last = cluster.sent(site)[earlier[site] :][-1:]
        return [(entry.stage, entry.round) for entry in last] == [(stage, number)]

    def hold_up(piece):
        if b"pull-object" in piece and has_answered("north", 1, 1):
            fetching.set()
            killed.wait(PATIENCE)

    earlier = {site: len(cluster.sent(site)) for site in SITES}

    # The run dies while a site has only a part of its next message.
    fetching, killed = threading.Event(), threading.Event()
    cluster.tap.swallow = hold_up
    run = cluster.run(workspace)
    wait_for(fetching.is_set, "north to fetch its second round")
    run.stop(signal.SIGKILL)
    assert stopped(cluster, workspace) == "interrupted"
    killed.set()

    # The site has trained and saved its round, but the server never hears of it.
    cluster.tap.swallow = lambda piece: b"train.round" in piece and has_answered("east", 2, 2)
    run = cluster.run(workspace, "--resume")
    wait_for(cluster.tap.swallowed.is_set, "east to answer its last round")
    cluster.sites["east"].kill_all()
    cluster.tap.swallow = lambda _: False
    cluster.sites["east"].start()

    run.wait_to_say("Stage 2 of 3, east: testing")
    (superlink,) = cluster.server.family("server.deploy.link.superlink")
    os.kill(superlink, signal.SIGKILL)

    assert finished(run, workspace) == embedded
    assert "The ServerApp has ended early" in run.err
    record = Workspace(workspace).load(json.loads(run.out)["run"])
    assert [row.number for row in record.rounds if row.site == "east"] == [1, 2]
    rounds = [entry for entry in cluster.sent("east", record.id) if entry.round]
    assert [entry.round for entry in rounds] == [1, 2, 2]
    assert rounds[1].sha256 == rounds[2].sha256


def test_under_the_default_budget_a_kill_brings_no_fresh_noise_and_no_uncounted_message(
    cluster, workspace
):
    def has_trained():
        return any(entry.spent and entry.round for entry in cluster.sent("east"))

    private = {"privacy.epsilon": 8, "privacy.exact_counts": False, "schedule": "listed"}
    flags = set_flags(
        private | {"privacy.classes": ["blue", "green", "red"], "evaluation.every": 3}
    )
    with ExitStack() as stack:
        for site in SITES:
            stack.enter_context(cluster.configured(site, lambda kit: kit.pop("privacy")))
        cluster.tap.swallow = lambda piece: b"train.round" in piece and has_trained()
        run = cluster.run(workspace, *flags)
        wait_for(cluster.tap.swallowed.is_set, "east to answer its round")
        run.stop(signal.SIGKILL)
        cluster.sites["east"].kill_all()
        assert stopped(cluster, workspace) == "interrupted"
        cluster.tap.swallow = lambda _: False
        cluster.sites["east"].start()
        report = json.loads(cluster.run(workspace, "--resume").wait().out)
        assert "too little of its privacy budget" in cluster.run(workspace, *flags).wait(2).err

    first, second = (entry for entry in cluster.sent("east", report["run"]) if entry.round)
    assert (first.sha256, second.spent.repeated) == (second.sha256, True)
    for site in SITES:
        sent, totals = cluster.sent(site, report["run"]), report["ledgers"][site]
        assert totals["messages"] == Counter(entry.kind for entry in sent)
        assert totals["bytes"] == sum((Counter({e.kind: e.bytes}) for e in sent), Counter())
        assert totals["epsilon"] == pytest.approx(8)
    assert MARKER.lower().encode() not in cluster.seen_by_the_server(workspace).lower()


def test_a_failing_network_loses_nothing_and_repeats_no_work(cluster, embedded, workspace):
    calls = ["pull-object", "confirm-message-received", "push-messages", "push-object"]
    # Each call is lost once on its way and once on its way back. A cut handshake follows each.
    faults = [(call, back) for call in calls for back in (False, True)] + [("pull-messages", True)]
    handshakes, outage = [], []

    def cut(call, piece, back):
        if not (faults or outage) and call == "push-object":
            outage.append(time.monotonic() + 15)
        if (call, back) in faults and (call != "pull-messages" or b"train.round" in piece):
            faults.remove((call, back))
            handshakes.append(True)
            return True
        return bool(outage) and time.monotonic() < outage[0]

    cluster.tap.cut = cut
    cluster.tap.down = lambda: handshakes.pop() if handshakes else cut("", b"", False)
    before = {name: len(site.err) for name, site in cluster.sites.items()}
    run = cluster.run(workspace)
    assert finished(run, workspace) == embedded
    assert (faults, handshakes, len(outage)) == ([], [], 1)
    for name, site in cluster.sites.items():
        assert site.process.poll() is None
        assert "Traceback" not in site.err[before[name] :]
        sent = cluster.sent(name, json.loads(run.out)["run"])
        assert [entry.round for entry in sent if entry.round] == [1, 2]


def test_ctrl_c_stops_the_run_and_the_work_at_the_sites(cluster, workspace):
    # While we hold its lock, north is busy with its first message for as long as we like.
    north, lock = cluster.sites["north"], cluster.folder / "turns"
    with cluster.configured("north", lambda kit: kit.update(lock=str(lock))), FileLock(lock):
        run = cluster.run(workspace)
        wait_for(lambda: len(north.family("forkserver")) == 2, "north to set to work")
        assert_no_secret_shows(cluster)
        run.process.send_signal(signal.SIGINT)
        assert "To resume" in run.wait(130).err
        assert stopped(cluster, workspace) == "interrupted"
        wait_for(lambda: len(north.family("forkserver")) == 1, "north to drop the work", 60)


def test_a_hospital_that_stays_away_stops_the_run_or_leaves_a_gap(cluster, workspace, tmp_path):
    quick = {"train.epochs": 1}
    cluster.sites["east"].stop()
    run = cluster.run(workspace, *set_flags(quick | {"absence.deadline": 35})).wait(1)
    assert "No answer from east within" in run.err
    assert "To resume" in run.err
    run = cluster.run(workspace, "--resume", "--set", "absence.policy=skip")
    report = json.loads(run.wait().out)
    assert [gap["site"] for gap in report["gaps"]] == ["east"]
    others = shutil.copytree(cluster.data, tmp_path / "two", ignore=shutil.ignore_patterns("east"))
    alone = fedsim.simulate(others, settings=cluster.settings | quick, device="cpu")
    assert report["stages"] == alone["stages"]


def test_an_unregistered_key_is_refused_until_it_is_added(cluster, tmp_path):
    kit = shutil.copytree(
        cluster.kit("east"), tmp_path / "kit", ignore=shutil.ignore_patterns("state", "site.key")
    )
    (tmp_path / "west.pub").write_text(cluster.fedsim("site", "key", kit).wait().out)
    assert "does not know this site's key" in cluster.fedsim("site", "serve", kit).wait(2).err

    cluster.fedsim(
        "deploy", "add", cluster.deployment, "west", "--key", tmp_path / "west.pub"
    ).wait()
    try:
        cluster.server.wait_to_say("Sites with a key: 4")
        west = cluster.fedsim("site", "serve", kit)
        wait_for(lambda: cluster.status()["west"]["connected"], "west to join")
    finally:
        cluster.fedsim("deploy", "remove", cluster.deployment, "west").wait()
    assert "does not know this site's key" in west.wait(2).err


def test_a_node_that_claims_anothers_name_is_refused(cluster, workspace):
    with cluster.configured("east", lambda kit: kit["site"].update(name="north")):
        run = cluster.run(workspace).wait(1)
    assert "it has the key of 'east' but says 'north'" in run.err
    assert not Workspace(workspace).load(Workspace(workspace).find(None)).sites


def test_a_site_with_other_weights_is_refused(cluster, workspace, tiny_weights, tmp_path):
    other = shutil.copytree(tiny_weights, tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    save_file(weights | {"cls_token": weights["cls_token"] + 1}, other / "model.safetensors")
    models = {str(tiny_weights): str(other)}
    with cluster.configured("east", lambda kit: kit.update(models=models)):
        assert "backbone weights at east" in cluster.run(workspace).wait(2).err


def test_the_public_port_serves_no_control_request(cluster):
    public = Control(f"localhost:{cluster.port}", cluster.deployment / "ca.crt")
    for request in (public.nodes, lambda: public.start({})):
        with pytest.raises(ControlError, match="HTTP 404"):
            request()
    trust = ssl.create_default_context(cafile=cluster.deployment / "ca.crt")
    with httpx.Client(base_url=f"https://{public.address}", verify=trust, trust_env=False) as web:
        assert web.get("/docs").status_code == 404
        assert web.post("/v1/runtime/acquire-task").status_code == 404


def test_the_control_port_serves_nobody_without_the_credential(cluster, tmp_path):
    (tmp_path / "wrong").write_text("0" * 64)
    authority = cluster.deployment / "ca.crt"
    for credential in (None, tmp_path / "wrong"):
        other = Control(cluster.control.address, authority, credential)
        for request in (other.nodes, partial(other.start, {}), partial(other.stop, "run")):
            with pytest.raises(ControlError, match="without its credential"):
                request()
    address, trust = cluster.control.address, ssl.create_default_context(cafile=authority)
    with httpx.Client(base_url=f"https://{address}", verify=trust, trust_env=False) as web:
        routes = [route.path for route in iter_route_contexts(create_app().routes)]
        assert {"/v1/runtime/acquire-task", "/v1/control/start-run"} <= set(routes)
        empty = {"content-type": "application/protobuf"}
        assert {p: s for p in routes if (s := web.post(p, headers=empty).status_code) != 401} == {}


def test_code_in_a_runs_bundle_is_not_run_at_a_site(cluster, workspace, tmp_path):
    app = tmp_path / "app"
    app.mkdir()
    table = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    del table["tool"]["flwr"]["app"]["fab-exclude"]
    table["tool"]["flwr"]["app"]["components"]["clientapp"] = "bundled:app"
    (app / "pyproject.toml").write_text(tomli_w.dumps(table), encoding="utf-8")
    ran = tmp_path / "ran"
    code = f"open({str(ran)!r}, 'w')\nimport sites.client.app\napp = sites.client.app.app\n"
    (app / "bundled.py").write_text(code)

    home, config = cluster.deployment / "state", f"workspace={json.dumps(str(workspace))}"
    flwr = cluster.program("flwr", "run", app, "-c", config, "--format", "json", FLWR_HOME=home)
    flower_run = json.loads(flwr.wait().out)["run-id"]
    store = Workspace(workspace)
    wait_for(lambda: store.run_ids() and store.load(store.find(None)).sites, "the sites to answer")
    cluster.program("flwr", "stop", flower_run, FLWR_HOME=home).wait()
    assert not ran.exists()
    assert b"/get-fab" not in b"".join(cluster.tap.streams)


def test_a_site_behind_a_proxy_has_asked_it_for_the_server_alone(cluster):
    assert cluster.proxy.asked == {f"CONNECT localhost:{cluster.tap.port}"}


def test_no_process_is_left_behind(cluster):
    cluster.await_poll("north")
    cluster.sites["north"].stop(signal.SIGKILL)
    cluster.sites["east"].stop(signal.SIGINT)
    wait_for(lambda: "east" not in cluster.online(), "east, which was not killed, to sign off", 30)
    cluster.server.stop(signal.SIGKILL)
    cluster.sites["central"].stop(signal.SIGTERM)
    assert not [process for program in cluster.programs for process in program.family()]
