"""The command, and the app without a browser. browsing/ looks at the pages."""

import re
import shlex
import shutil
import socket
import sys
import urllib.request
from types import SimpleNamespace

import pytest
from markupsafe import Markup
from streamlit.testing.v1 import AppTest

from dashboard.screen import frame
from dashboard.screen.pages import PAGES
from fedsim.protocol import Failure
from server.errors import failure_error
from server.reporting.reports import build_report
from server.store import tables
from server.store.journal import Journal
from server.store.workspace import Workspace
from tests.dashboard.invented import answering, record
from tests.helpers import ROOT, start_python


@pytest.fixture
def page(monkeypatch):
    def show(workspace, path="overview", **address):
        monkeypatch.setattr(sys, "argv", ["app.py", str(workspace)])
        monkeypatch.setattr(frame, "PAGES", [each for each in PAGES if each.path == path])
        app = AppTest.from_file(str(ROOT / "dashboard" / "app.py"), default_timeout=60)
        app.query_params.update(address)
        return look(app)

    return show


def look(app):
    assert not app.run().exception
    text = Markup("".join(element.proto.body for element in app.get("html"))).striptags()
    return SimpleNamespace(text=text, code=app.code, app=app)


def two_hospitals(*missed):
    return [answering(name, [40, 40, 0], *[[*missed, 0]] * 2) for name in ("north", "south")]


def test_a_dead_run_says_how_to_resume(page, awkward, workspace):
    shutil.copytree(awkward.workspace, workspace)
    Workspace(workspace).update(awkward.report["run"], status="running")
    app = page(workspace)
    assert "This run was stopped" in app.text
    assert f"--resume {awkward.report['run']}" in app.code[0].value


def test_a_diverged_run_is_offered_no_resume(page, workspace):
    error = str(failure_error([Failure(site="north", code="diverged")]))
    record(Workspace(workspace), two_hospitals(5, 5), done=1, status="failed", error=error)
    shown = page(workspace)
    assert "lower train.learning_rate" in shown.text
    assert not shown.code


@pytest.mark.parametrize("asked", [{"hospital": "nort"}, {"hospital": "North"}, {"run": "ru"}])
def test_a_misspelt_address_shows_no_other_results(page, workspace, asked):
    record(Workspace(workspace), two_hospitals(5, 5))
    shown = page(workspace, "hospital", **asked)
    assert f"'{next(iter(asked.values()))}'" in shown.text
    assert "87.5%" not in shown.text
    assert "87.5%" in page(workspace, "hospital", hospital="north").text


def test_only_a_choice_changes_the_address_and_it_then_names_the_run(page, workspace):
    record(Workspace(workspace), two_hospitals(5, 5))
    app = page(workspace, "hospital").app
    assert not app.query_params
    app.selectbox("hospital").select("south").run()
    assert app.query_params == {"run": "run", "hospital": "south"}


@pytest.mark.parametrize("address", [{}, {"run": "refused"}])
def test_a_refused_run_is_explained_and_the_corrected_one_followed(page, workspace, address):
    store = Workspace(workspace)
    record(store, two_hospitals(5, 5), run_id="older")
    with store.claim("refused"):
        store.create("refused", {})
        app = page(workspace, **address).app
    store.delete("refused")
    for _ in range(2):
        assert "Run refused is gone" in look(app).text
    record(store, two_hospitals(5, 5), run_id="corrected")
    for _ in range(2):
        text = look(app).text
        assert ("run corrected" in text, "is gone" in text, "new run" in text) == (
            True,
            False,
            False,
        )


def test_a_new_run_is_announced_and_not_swapped_in(page, workspace):
    record(Workspace(workspace), two_hospitals(5, 5), run_id="first")
    app = page(workspace).app
    record(Workspace(workspace), two_hospitals(9, 9), run_id="second")
    text = look(app).text
    assert ("run first" in text, "There is a new run: second" in text) == (True, True)
    app.button[0].click()
    text = look(app).text
    assert ("run second" in text, "new run" in text) == (True, False)


def test_a_later_baseline_is_not_taken_for_the_model(page, workspace):
    store = Workspace(workspace)
    record(store, two_hospitals(2, 2), run_id="joined")
    record(store, two_hospitals(20, 20), {"method": "local"}, run_id="alone")
    assert "The model is right in 95.0%" in page(workspace).text
    assert "A hospital's own model is right in 50.0%" in page(workspace, run="alone").text
    for path in ("compare", "hospital"):
        for run in ("joined", "alone"):
            text = page(workspace, path, run=run).text
            assert re.search(r"\+45.0 points [^%]* better", text)
            assert not re.search(r"\d worse", text)


def test_a_baseline_with_another_input_is_not_passed_off_as_training_alone(page, workspace):
    store = Workspace(workspace)
    record(store, two_hospitals(2, 2), run_id="joined")
    record(store, two_hospitals(20, 20), {"method": "local", "image.size": 56}, run_id="alone")
    assert "Against training alone" not in page(workspace, "hospital").text


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"seed": 3, "positive": ["red"], "fusion.warm_start": False, "split.folds": 3},
        {"method": "fedavg", "schedule": "joint", "split.version": 1},
    ],
)
def test_the_offered_command_gives_the_gain_over_training_alone(
    page, command, simulate, federation, tmp_path, settings
):
    workspace, data = tmp_path / "my runs", federation.rename(tmp_path / "St Mary's")
    report = simulate(data, settings | {"train.epochs": 1}, workspace=workspace)
    record(Workspace(workspace), two_hospitals(5, 5))
    (offered,) = page(workspace, "compare", run=report["run"]).code
    done = command(*shlex.split(offered.value)[1:])
    assert done.code == 0, done.err
    alone = build_report(Workspace(workspace))
    assert (alone["method"], alone["fingerprints"]) == ("local", report["fingerprints"])
    assert alone["settings"]["positive"] == report["settings"]["positive"]
    assert "Against training alone" in page(workspace, "hospital", run=report["run"]).text
    assert not page(workspace, "compare", run=report["run"]).code


def test_the_offered_command_trains_alone_by_the_recipe_of_an_older_run(page, workspace):
    record(Workspace(workspace), two_hospitals(5, 5), {"head.version": 1, "train.epochs": 6})
    (offered,) = page(workspace, "compare").code
    assert {"head.version=1", "train.epochs=6"} <= set(shlex.split(offered.value))


def test_the_offered_command_names_the_demo(page, workspace):
    record(Workspace(workspace), two_hospitals(5, 5), options={"demo": "lesions"})
    (offered,) = page(workspace, "compare").code
    assert shlex.split(offered.value)[1:] == ["run", "--demo", "lesions", "--method", "local"]


@pytest.mark.parametrize("done", [0, 1])
def test_the_rounds_of_an_unfinished_turn_count_as_sent(page, workspace, done):
    store = Workspace(workspace)
    record(store, two_hospitals(5, 5), done=done)
    app = page(workspace, "sent").app
    place = {"run_id": "run", "stage": done + 1, "site": ("north", "south")[done]}
    Journal(store, "run").commit(
        tables.Round(**place, number=number, figures={}, seconds=1, reply_bytes=70_000)
        for number in (1, 2)
    )
    assert "140.0 kB" in look(app).text


def test_a_run_that_has_just_begun_is_marked_synthetic(page, workspace):
    store = Workspace(workspace)
    with store.claim("new"):
        store.create("new", {})
        assert "Running. There are no results yet." in page(workspace).text
        store.update("new", federation={"name": "demo", "synthetic": True})
        assert "Synthetic data" in page(workspace).text


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_every_page_shows_what_an_earlier_release_stored(page, workspace, release):
    shutil.copytree(ROOT / "tests" / "releases" / release / "workspace", workspace)
    (run,) = Workspace(workspace).run_ids()
    for each in PAGES:
        assert f"run {run}" in page(workspace, each.path).text


def test_a_damaged_workspace_is_named(page, workspace):
    workspace.mkdir()
    (workspace / "fedsim.db").write_text("not a database" * 100)
    assert "Cannot open the database" in page(workspace).text


def test_the_command_serves_on_loopback(command, workspace):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert command("dashboard", "--port", port).code == 2
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with start_python("-m", "fedsim", "dashboard", "--port", port) as process:
        try:
            assert any(f"http://127.0.0.1:{port}" in line for line in process.stdout)
            with direct.open(f"http://127.0.0.1:{port}/_stcore/health", timeout=30) as reply:
                assert reply.status == 200
        finally:
            process.terminate()
            process.communicate()
