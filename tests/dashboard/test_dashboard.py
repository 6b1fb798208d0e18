import shutil
import socket
import sys
import urllib.request

import pytest
from streamlit.testing.v1 import AppTest

from dashboard.charts import curve_rows
from server.store.workspace import Workspace
from tests.helpers import ROOT, start_python


@pytest.fixture
def page(monkeypatch):
    def show(workspace):
        monkeypatch.setattr(sys, "argv", ["app.py", str(workspace)])
        app = AppTest.from_file(str(ROOT / "dashboard" / "app.py"), default_timeout=60).run()
        assert not app.exception
        return app

    return show


def test_a_finished_run_shows_the_reports_numbers(page, unbroken):
    app = page(unbroken.workspace)
    assert [metric.value for metric in app.metric] == ["100.0%", "100.0%", "42.9%"]
    assert app.dataframe[0].value["Hospital"].tolist() == unbroken.report["order"]
    assert len(app.get("vega_lite_chart")) == 1
    assert not app.radio[0].set_value("balanced_accuracy").run().exception


def test_each_hospital_has_a_point_at_every_stage(unbroken):
    east = [row for row in curve_rows(unbroken.report, "accuracy") if row["hospital"] == "east"]
    scores = [stage["sites"]["east"]["accuracy"] for stage in unbroken.report["stages"]]
    assert [(row["since"], row["score"]) for row in east] == list(
        zip([-1, 0, 1], scores, strict=True)
    )


def test_an_empty_workspace_says_how_to_start(page, workspace):
    assert page(workspace).code[0].value.endswith("fedsim run")


def test_a_dead_run_says_how_to_resume(page, unbroken, workspace):
    shutil.copytree(unbroken.workspace, workspace)
    Workspace(workspace).update(unbroken.report["run"], status="running")
    assert f"--resume {unbroken.report['run']}" in page(workspace).code[0].value


def test_a_run_that_has_just_begun_is_marked_synthetic(page, workspace):
    store = Workspace(workspace)
    with store.claim("new"):
        store.create("new", {})
        assert page(workspace).info[0].value.startswith("Running")
        store.update("new", federation={"name": "demo", "synthetic": True})
        app = page(workspace)
    assert app.info[0].value.startswith("Running")
    assert app.warning[0].value.startswith("Synthetic")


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
