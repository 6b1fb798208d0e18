"""What sites in one process share must never show in a result."""

from collections import Counter

import pytest
import torch
from flwr.app import ArrayRecord

from fedsim import protocol
from fedsim.methods.routed.classes import Routed
from fedsim.settings.sections import Settings
from sites.cases.manifest import Manifest
from sites.cases.state import RunState
from sites.catalogue.case import Case
from sites.client import app, memo
from tests.helpers import outcome


@pytest.fixture(autouse=True)
def _empty():
    yield
    memo.forget()


def test_a_model_is_built_once_for_all_sites_and_forgetting_changes_nothing(
    simulate, federation, workspace, unbroken, monkeypatch
):
    built, predictor, handle = Counter(), Routed.predictor, app._handle

    def counted(method, backbone, model):
        built[len(model.scope.sites)] += 1
        return predictor(method, backbone, model)

    monkeypatch.setattr(Routed, "predictor", counted)
    simulate(federation)
    assert built == {1: 2, 2: 2, 3: 2}  # To calibrate, and to test.
    built.clear()
    monkeypatch.setattr(app, "_handle", lambda *asked: memo.forget() or handle(*asked))
    assert outcome(simulate(federation), workspace) == unbroken.outcome
    assert built == {1: 4, 2: 5, 3: 6}


@pytest.mark.parametrize(
    ("kind", "method"), [(protocol.Train, "routed"), (protocol.Evaluate, "mine.py:Mine")]
)
def test_whoever_may_write_to_its_tensors_gets_copies(kind, method):
    sent, asked = (
        ArrayRecord({"a": torch.ones(2)}),
        (kind.model_construct(), Settings(method=method)),
    )
    memo.received(sent).tensors(*asked)["a"].zero_()
    assert memo.received(sent).tensors(*asked)["a"].tolist() == [1, 1]


def saved(cache, site, label):
    state, case = RunState(cache, "run", site), Case("a.png", label)
    state.save_manifest(Manifest(cases=[case], digests={"a.png": "0"}), {})
    return state


def test_a_manifest_is_known_by_its_content(tmp_path):
    state = saved(tmp_path, "north", "red")
    assert memo.listed(state) is memo.listed(state)
    assert memo.listed(saved(tmp_path, "north", "tan")).manifest.cases[0].label == "tan"
    state.manifest_path.write_bytes(state.manifest_path.read_bytes().replace(b"tan", b"red"))
    assert memo.listed(state) is None


def test_manifests_beyond_the_limit_do_not_push_out_all_the_others(tmp_path, monkeypatch):
    states = [saved(tmp_path, site, "red") for site in "abcd"]
    monkeypatch.setattr(memo, "_MANIFEST_BYTES", states[0].manifest_path.stat().st_size)
    first, second = ([memo.listed(state) for state in states] for _ in range(2))
    assert [old is new for old, new in zip(first, second, strict=True)] == [True] + [False] * 3
