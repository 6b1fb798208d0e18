"""What the outbox lets through, what it holds back, and what it records."""

import ast
import hashlib
import json
import re

import pytest
import torch

from fedsim import protocol
from fedsim.errors import RunError
from server.errors import DivergedError
from sites.client import app, ledger, releases
from sites.client.site import Site
from tests.helpers import EXACT, ROOT, for_method, start_python
from tests.sites.client.asking import ask, configure, describe, said

SCOPE = protocol.Scope(sites=["north"], groups=["north"], classes=["green", "red"])


@pytest.fixture
def train(kit, tiny):
    """Asks for the one round of `simplecil`, whose reply is `prototypes` [2, 24]."""
    settings = for_method(tiny, "simplecil") | {"method": "simplecil"}
    request = protocol.Train(run="one", settings=settings, data={}, stage=1, scope=SCOPE, round=1)
    return lambda: ask(kit, request.model_dump_json(), kind=request.kind)


def test_the_ledger_holds_what_was_sent(kit, train, command):
    reply = train()

    (entry,) = json.loads(command("site", "ledger", kit, "--json").out)
    text, values = reply.content["header"]["json"].encode(), reply.content["tensors"]["prototypes"]
    assert (entry["kind"], entry["run"], entry["header"]) == ("train.round", "one", said(reply))
    assert entry["tensors"] == {"prototypes": {"shape": [2, 24], "dtype": "float32", "bytes": 320}}
    assert entry["sha256"] == hashlib.sha256(text + values.data).hexdigest()
    assert "prototypes [2, 24]" in command("site", "ledger", kit).out
    assert "prototypes [2, 24]" in command("site", "ledger", kit, "--run", "one").out
    mistyped = command("site", "ledger", kit, "--run", "onne")
    assert (mistyped.code, "Did you mean 'one'" in mistyped.err) == (2, True)


def test_a_line_cut_short_spoils_no_other(kit, tiny, command):
    (kit / ledger.FILE_NAME).write_text('{"format": 1, "ti')
    ask(kit, describe(tiny))
    shown = command("site", "ledger", kit, "--json")
    assert [entry["kind"] for entry in json.loads(shown.out)] == ["query.describe"]
    assert "Line 1" in shown.err


def test_nothing_leaves_that_the_ledger_cannot_record(kit, tiny):
    (kit / ledger.FILE_NAME).mkdir()
    reply = ask(kit, describe(tiny))
    assert not reply.has_content()
    assert not reply.error.reason


def test_a_crash_is_reported_and_recorded(kit, tiny):
    assert said(ask(kit, describe(tiny), answer=app.report_crash))["code"] == "internal"
    assert [entry.kind for entry in ledger.read(kit)] == ["failure"]


def test_a_node_reports_a_crash_without_loading_torch(kit):
    code = (
        "import sys; from sites.client import app; from tests.sites.client.asking import ask, said;"
        "print(said(ask(sys.argv[1], '', answer=app.report_crash))['code'], 'torch' in sys.modules)"
    )
    out, err = start_python("-c", code, kit, cwd=ROOT).communicate()
    assert out.split() == ["bad_request", "False"], err


class Wider(protocol.Trained):
    file: str = "MARKER"


def tensors(**changes):
    return lambda reply: reply._replace(tensors=reply.tensors | changes)


def header(value):
    return lambda reply: reply._replace(header=value)


def test_a_reply_that_its_release_does_not_declare_is_held_back(kit, train, monkeypatch, caplog):
    fields, failure = {"cases": 1, "figures": {}}, protocol.Failure(site="north", code="internal")
    unasked = releases.Description()
    for change, code, reason in [
        (tensors(image=torch.ones(3)), "held_back", "1 tensor(s) that were not asked for"),
        (tensors(prototypes=torch.ones(9, 24)), "held_back", "(9, 24) in place of (2, 24)"),
        (tensors(prototypes=torch.ones(2, 24).double()), "held_back", "is torch.float64"),
        (tensors(prototypes=torch.ones(2, 24) / 0), "diverged", "prototypes holds values that"),
        (lambda reply: reply._replace(tensors={}), "held_back", "lacks the tensors prototypes"),
        (header(Wider(**fields)), "held_back", "Wider in place of Trained"),
        (header(failure), "held_back", "Failure in place of Trained"),
        (header(protocol.Trained.model_construct(cases=0, figures={})), "held_back", "cases"),
        (lambda reply: reply._replace(release=unasked), "held_back", "asked for its Description"),
        (lambda reply: releases.Failure().of(failure, reply.tensors), "held_back", "not asked for"),
        (lambda reply: (reply.header, reply.tensors), "internal", "release"),
    ]:
        with monkeypatch.context() as patch:
            honest = Site.train
            patch.setattr(Site, "train", lambda *all, f=change, g=honest: f(g(*all)))
            caplog.clear()
            reply = train()
        assert said(reply) == {"site": "north", "code": code, "count": 1}
        assert not reply.content["tensors"]
        assert reason in caplog.text
    assert {(entry.kind, len(entry.tensors)) for entry in ledger.read(kit)} == {("failure", 0)}


def test_a_reply_that_is_too_large_is_held_back(kit, tiny, monkeypatch, caplog):
    monkeypatch.setattr(protocol.base, "MAX_MESSAGE_BYTES", len(describe(tiny)))
    assert said(ask(kit, describe(tiny)))["code"] == "held_back"
    assert re.search(r"held back: it has \d+ bytes, over", caplog.text)


@pytest.mark.parametrize(
    ("value", "error", "reason"),
    [
        ("[:1]", RunError, r"was held back: prototypes has shape \(1, 24\) in place of \(2, 24\)"),
        (".numpy()", RunError, "was held back: prototypes is ndarray in place of a tensor"),
        ("; result.figures['loss'] = float('nan')", DivergedError, "computed values that are not"),
        ("/ 0", DivergedError, "was held back: prototypes holds values that are not finite"),
    ],
)
def test_a_simulation_names_the_mistake_in_a_users_method(
    simulate, federation, tmp_path, value, error, reason
):
    (tmp_path / "mine.py").write_text(
        "from fedsim.methods.registry import method_type\n"
        "class Mine(method_type('simplecil')):\n"
        "    def train(self, *given):\n"
        "        result = super().train(*given)\n"
        f"        result.reply['prototypes'] = result.reply['prototypes']{value}\n"
        "        return result\n"
    )
    with pytest.raises(error, match=f"ite 'north' {reason}"):
        simulate(federation, method="mine.py:Mine")


def test_a_dry_run_names_the_tensors_that_a_run_then_sends(kit, tiny, tiny_clip, command):
    def plan(table):
        table["settings"] = settings | EXACT
        table["models"][str(tiny_clip)] = str(tiny_clip)

    settings = for_method(tiny, "simplecil") | {"method": "simplecil"}
    settings["zero_shot.model"] = str(tiny_clip)
    configure(kit, plan)
    shown = command("site", "serve", kit, "--dry-run", "--device", "cpu").out
    fields = {"run": "one", "settings": settings, "data": {}, "stage": 1, "scope": SCOPE}
    for request in (protocol.Align(**fields), protocol.Train(**fields, round=1)):
        ask(kit, request.model_dump_json(), kind=request.kind)
    sent = [f"{k} {v.shape}" for entry in ledger.read(kit) for k, v in entry.tensors.items()]
    assert sent == ["means [1, 56]", "scatter [1596]", "prototypes [2, 24]"]
    assert re.findall(r"^  (\S+ \[[\d, ]+\])$", shown, re.MULTILINE) == sent


def test_only_the_outbox_builds_a_message():
    builders = {
        path.relative_to(ROOT).as_posix()
        for path in (ROOT / "sites").rglob("*.py")
        if "flwr" in (source := path.read_text(encoding="utf-8"))
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call)
        and re.search(r"\b(Message|create_\w*reply|make_message)$", ast.unparse(node.func))
    }
    assert builders == {"sites/client/outbox.py"}
