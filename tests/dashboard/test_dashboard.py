"""The command, and the app without a browser. test_browser.py looks at the pages."""

import shutil
import socket
import sys
import urllib.request
from types import SimpleNamespace

import pytest
from streamlit.testing.v1 import AppTest

from server.store.workspace import Workspace
from tests.helpers import ROOT, start_python


@pytest.fixture
def page(monkeypatch):
    def show(workspace):
        monkeypatch.setattr(sys, "argv", ["app.py", str(workspace)])
        app = AppTest.from_file(str(ROOT / "dashboard" / "app.py"), default_timeout=60).run()
        assert not app.exception
        text = "".join(element.proto.body for element in app.get("html"))
        return SimpleNamespace(text=text, code=app.code)

    return show


def test_a_dead_run_says_how_to_resume(page, awkward, workspace):
    shutil.copytree(awkward.workspace, workspace)
    Workspace(workspace).update(awkward.report["run"], status="running")
    app = page(workspace)
    assert "This run was stopped" in app.text
    assert f"--resume {awkward.report['run']}" in app.code[0].value


def test_a_run_that_has_just_begun_is_marked_synthetic(page, workspace):
    store = Workspace(workspace)
    with store.claim("new"):
        store.create("new", {})
        assert "Running. There are no results yet." in page(workspace).text
        store.update("new", federation={"name": "demo", "synthetic": True})
        assert "Synthetic data" in page(workspace).text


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
