"""`fedsim report --html`."""

import re
import shutil
from base64 import b64decode
from hashlib import sha256
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from server.store.workspace import Workspace
from tests.dashboard.scenes import MARKED_UP
from tests.helpers import start_python


class Document(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.texts, self.addresses = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        assert tag not in ("script", "link", "iframe")
        self.addresses += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_file_stands_alone_and_is_made_without_torch(awkward, tmp_path):
    record = awkward.workspace / "fedsim.db"
    before = record.read_bytes()
    arguments = ["report", "--html", "--workspace", awkward.workspace]
    out, imports = start_python("-X", "importtime", "-m", "fedsim", *arguments).communicate()
    file = tmp_path / f"{awkward.report['run']}.html"
    assert out == f"Wrote {file.name}\n", imports[-2000:]
    assert re.search(r"\| +altair\n", imports)
    assert not re.search(r"\| +(torch|streamlit)\n", imports)
    assert record.read_bytes() == before

    document = Document(file.read_text("utf-8"))
    assert {MARKED_UP, "For research. Not for diagnosis."} <= set(document.texts)
    assert f"{awkward.report['summary']['final_accuracy']:.1%}" in document.texts
    assert all(address.startswith(("#", "data:")) for address in document.addresses)
    curves = next(address for address in document.addresses if address.startswith("data:"))
    assert MARKED_UP in ElementTree.fromstring(b64decode(curves.partition(",")[2])).itertext()


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        (
            {"method": "fedavg", "schedule": "joint", "train.epochs": 1},
            "All hospitals trained together",
        ),
        ({"method": "simplecil", "evaluation.every": 5}, "As hospitals joined"),
    ],
)
def test_other_schedules_have_a_report(command, simulate, federation, tmp_path, settings, told):
    simulate(federation, settings)
    assert command("report", "--html", "--to", "out.html").code == 0
    assert told in (tmp_path / "out.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["--html", "--to", "labels.csv"], "does not end in .html"),
        (["--html", "mine.html"], "--to mine.html"),
        (["--to", "mine.html"], "Add --html"),
        (["--html", "--json"], "Leave one out"),
    ],
)
def test_a_slip_writes_nothing(command, awkward, tmp_path, arguments, hint):
    done = command("report", "--workspace", awkward.workspace, *arguments)
    assert (done.code, hint in done.err) == (2, True)
    assert not list(tmp_path.iterdir())


def test_only_an_unedited_report_of_the_same_run_is_replaced(command, workspace, tmp_path):
    store, file = Workspace(workspace), tmp_path / "out.html"
    for run in ("first", "second"):
        with store.claim(run):
            store.create(run, {})

    def write(run):
        return command("report", run, "--html", "--to", file)

    assert write("first").code == 0
    written = file.read_bytes()
    store.update("first", status="failed", error="No room.")
    assert write("first").code == 0
    assert b"No room." in file.read_bytes()
    edited = written.replace(b"</body>", b"<p>My notes</p></body>")
    for run, content in [("second", written), ("first", edited), ("first", b"<p>Mine</p>")]:
        file.write_bytes(content)
        done = write(run)
        assert (done.code, "another name" in done.err, file.read_bytes()) == (2, True, content)


def test_a_report_in_an_earlier_layout_is_known_by_its_seal(command, workspace, tmp_path):
    store, file, page = Workspace(workspace), tmp_path / "first.html", b"<p>Earlier</p>"
    with store.claim("first"):
        store.create("first", {})
    seal = f"<!-- fedsim report of run first, sha256 {sha256(page).hexdigest()} -->\n"
    file.write_bytes(seal.encode() + page)
    assert command("report", "--html").code == 0
    assert page not in file.read_bytes()


def test_the_file_holds_no_full_path(classifier, tiny_weights, command, workspace, tmp_path):
    shutil.copytree(classifier.workspace, workspace)
    error = rf"{tmp_path}/my runs/a.png is missing. See 'C:\Users\me\b.py', or 1 / 2 of x/y/z."
    Workspace(workspace).update(classifier.report["run"], status="failed", error=error)
    assert command("report", "--html", "--to", "report.html").code == 0
    text = " ".join(Document((tmp_path / "report.html").read_text("utf-8")).texts)
    assert "Reason: a.png is missing. See 'b.py', or 1 / 2 of x/y/z." in text
    assert tiny_weights.parent.name not in text
