"""Whatever the method and the task, nothing leaves but what has passed through the noise."""

import itertools
import json
from functools import partial

import numpy as np
import pytest
import torch
from flwr.app import Array

import fedsim
from fedsim import protocol
from fedsim.errors import InputError
from fedsim.methods.registry import KEEPING, METHODS, PRIVATE, build_method
from fedsim.methods.resolving import resolve_settings
from fedsim.privacy import curator
from fedsim.privacy.curator import Curator
from fedsim.privacy.rounding import rounded
from server.store import Workspace
from sites.catalogue.case import Case
from sites.client import app, ledger
from sites.client.kit import Kit
from sites.client.site import Site, shared_backbone
from sites.privacy import describing, tallying
from sites.privacy.policy import Policy
from tests.findings import write_finding_site
from tests.helpers import artefact, for_method, write_masked_site, write_site
from tests.sites.client.asking import ask, said

EVERY = [(method, task) for method, tasks in METHODS.items() for task in tasks]
NOISY = [(method, task) for method, tasks in PRIVATE.items() for task in tasks]


def write(folder, task, size, border):
    if task == "classification":
        write_site(folder / "north", {"red": size, "green": 3 * size}, "2015", border, sex="F")
    elif task == "multilabel":
        write_finding_site(folder / "north", ("red", "green"), "2015", border, cases=4 * size)
    else:
        write_masked_site(folder / "north", {"red": 255}, "2015", border, cases=2 * size)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("method", "task"), NOISY)
def test_the_server_learns_of_the_data_only_through_the_noisy_sums(
    method, task, simulate, tmp_path, workspace, monkeypatch
):
    """Other patients, given the same sums, leave the same record to the last bit."""
    honest, totals = Curator.total, []

    def recording(*given):
        totals.append(honest(*given))
        return totals[-1]

    def record(data, total):
        monkeypatch.setattr(Curator, "total", total)
        settings = {"privacy.epsilon": 8, "train.epochs": 1, "train.batch_size": 32}
        if task == "classification":
            settings |= {"positive": "red", "subgroups": "sex", "privacy.subgroup_values": "f"}
        settings = for_method(settings, method, task) | {"privacy.epsilon": 8}
        run = simulate(data, settings, method=method, task=task)["run"]
        stored = Workspace(workspace).load(run)
        told = stored.sites[0].description | {"data": "", "content": ""}
        tensors = {name: t.tolist() for name, t in artefact(workspace, run).items()}
        rows = [row.figures for row in stored.rounds], [row.counts for row in stored.metrics]
        return told, tensors, rows, [row.calibration for row in stored.stages]

    for module in (describing, tallying):
        monkeypatch.setattr(module, "rounded", lambda counts, floor, *_: rounded(counts, floor, 0))
    first = record(write(tmp_path / "one", task, 10, 0), recording)

    def replayed(*given):
        honest(*given)
        return totals.pop(0)

    assert record(write(tmp_path / "other", task, 14, 200), replayed) == first
    assert totals == []


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", "segmentation", "multilabel"])
def test_the_outbox_holds_back_every_methods_exact_replies(
    task, deploy, tiny, tmp_path, monkeypatch
):
    """Even if the site's own refusal of the run were got round."""
    data = write(tmp_path / "data", task, 5, 0)
    kit = deploy({"task": task}, data).kits["north"]
    monkeypatch.setattr(Policy, "check", lambda *_: None)
    classes = ["foreground"] if task == "segmentation" else ["green", "red"]
    scope = protocol.Scope(sites=["north"], groups=["north"], classes=classes)
    for method in (name for name, own in EVERY if own == task and name not in KEEPING):
        values = for_method(tiny | {"train.epochs": 1}, method, task)
        settings = resolve_settings(values | {"method": method, "task": task})
        fields = {
            "run": f"{method}-{task}",
            "settings": settings.model_dump(mode="json"),
            "data": {},
        }
        train = protocol.Train(**fields, stage=1, scope=scope, round=1)
        turn = Site(Kit.open({"kit": str(kit), "device": "cpu"}), train, settings)._turn(train)
        sent = build_method(settings, shared_backbone(settings, "cpu").shape).send(turn, [], {})
        for request, arrays in ((protocol.Describe(**fields), {}), (train, sent)):
            reply = ask(kit, request.model_dump_json(), arrays, request.kind)
            assert (method, said(reply)["code"]) == (method, "held_back")
    assert {entry.kind for entry in ledger.read(kit)} == {"failure"}


@pytest.mark.parametrize("kind", ["query.describe", "train.round", "evaluate.test"])
def test_a_reply_without_a_charge_in_the_account_is_held_back(deploy, monkeypatch, kind):
    honest, hospitals = app._answer, deploy()

    def unpaid(host, request, arrays):
        reply = honest(host, request, arrays)
        return reply._replace(receipt=None) if request.kind == kind else reply

    hospitals.client = partial(app._handle, Kit, app._log_error, unpaid)
    with pytest.raises(fedsim.errors.RunError, match="held back"):
        hospitals.run()
    assert hospitals.sent("north", kind) == []


@pytest.mark.parametrize(("method", "task"), sorted({*EVERY} - {*NOISY}))
def test_a_method_without_a_mechanism_is_refused_at_once(method, task):
    with pytest.raises(InputError, match=r"has no private form.* Choose from: routed"):
        resolve_settings({"method": method, "task": task, "privacy.epsilon": 8})


@pytest.mark.parametrize(
    "setting", [{"split.by": "image"}, {"zero_shot.model": "ViT-B-32"}, {"split.version": 2}]
)
def test_settings_that_would_get_round_the_noise_are_refused(setting):
    with pytest.raises(InputError, match=f"leave out {next(iter(setting))}"):
        resolve_settings(setting | {"privacy.epsilon": 8})


def test_with_noise_no_patient_moves_anothers_split(simulate, tmp_path):
    def sides(folder, count):
        write_site(folder / "north", {"red": count, "green": 5})
        run = simulate(folder, {"privacy.epsilon": 8})["run"]
        (file,) = (tmp_path / "cache" / "runs" / run).rglob("manifest.json")
        return {c["patient_id"]: c["split"] for c in json.loads(file.read_text())["cases"]}

    assert sides(tmp_path / "a", 5).items() <= sides(tmp_path / "b", 15).items()


def test_a_model_that_fails_on_an_image_does_not_fail_the_reply(deploy):
    hospitals = deploy({"evaluation.every": 3})

    def poisoned(message, context):
        if message.metadata.message_type == protocol.Evaluate.kind:
            tensors = message.content["tensors"].to_torch_state_dict()
            tensors["heads"] = torch.full_like(tensors["heads"], torch.inf)
            message.content["tensors"] = type(message.content["tensors"])(tensors)
        return app.app(message, context)

    hospitals.client = poisoned
    assert hospitals.run()["status"] == "finished"


def test_noise_may_name_a_class_that_a_site_lacks_or_hide_one_for_a_stage(deploy, monkeypatch):
    signs = itertools.cycle([4.0, -4.0, 4.0])
    monkeypatch.setattr(curator, "gaussian", lambda shape: np.full(shape, next(signs)))
    report = deploy().run()
    assert (report["status"], [*report["sites"]["central"]["classes"]]) == (
        "finished",
        ["blue", "green", "red"],
    )


def test_a_malformed_model_fails_even_where_no_patient_would_meet_it(deploy):
    """Or a split that could hold only one known patient would tell whether they are there."""
    hospitals = deploy({"split.test": 0.0})

    def malformed(message, context):
        if message.metadata.message_type == protocol.Evaluate.kind:
            message.content["tensors"]["doubts"] = Array(np.ones(7, np.float32)[:, None, None])
        return app.app(message, context)

    hospitals.client = malformed
    with pytest.raises(fedsim.errors.RunError):
        hospitals.run()
    assert hospitals.sent("north", "evaluate.test") == []


def test_an_offer_is_the_same_under_any_floor_of_the_run(deploy, tiny, tmp_path):
    kit = deploy({"task": "segmentation"}, write(tmp_path / "data", "segmentation", 5, 0)).kits

    def offer(floor):
        values = tiny | {"task": "segmentation", "privacy.epsilon": 1, "min_class_size": floor}
        settings = resolve_settings(values).model_dump(mode="json")
        request = protocol.Consent(run="offer", settings=settings, data={})
        told = said(ask(kit["north"], request.model_dump_json(), kind=request.kind))
        return told | {"min_class_size": None}

    assert offer(3) == offer(1000)
    assert offer(3)["without_patient_id"] == 1


def test_a_model_cannot_count_the_cases_by_failing_on_all_other_numbers(deploy):
    hospitals, sizes = deploy({"train.batch_size": 512}), []

    def counting(message, context):
        if message.metadata.message_type == protocol.Evaluate.kind:
            tensors = message.content["tensors"]
            for size in range(10, 30):
                tensors["spread"] = Array(np.ones((size, 1), np.float32))
                sizes.append("failure" in app.app(message, context).content)
            raise KeyboardInterrupt
        return app.app(message, context)

    hospitals.client = counting
    with pytest.raises(KeyboardInterrupt):
        hospitals.run()
    assert sizes == [True] * 20


def test_listed_values_of_subgroups_are_read_as_the_tables_are():
    cases = [Case("x", "red", subgroups=(("Sex", each),)) for each in ("female", "male", "zq7")]
    assert describing.listed_values(cases, "Sex", ["F", "Male"]) == ["F", "Male", ""]


def test_exact_counts_cannot_stand_beside_a_budget():
    with pytest.raises(ValueError, match="would get round any budget"):
        Policy(exact_counts=True)
