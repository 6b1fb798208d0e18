"""A hospital's budget, against a server that runs, fails, retries and asks for too much."""

import json
import shutil
from collections import Counter

import pytest
from flwr.app import Error, Message
from flwr.common.constant import ErrorCode

from fedsim import protocol
from fedsim.errors import InputError, RunError
from server.runs.membership import join, withdraw
from sites.client import app
from sites.privacy.account import FILE_NAME
from tests.sites.client.asking import configure

NOTHING = {"north": 0, "east": 0, "central": 0}
FREE = ("query.consent", "query.unmask", "failure")


def asked(message):
    return json.loads(message.content["header"]["json"]) | {"kind": message.metadata.message_type}


def is_at(context, site):
    return context.node_config["kit"].endswith(site)


def test_a_run_spends_the_default_budget_and_a_second_is_refused(deploy, caplog):
    screening = {"positive": "red", "target_sensitivity": 0.01}
    hospitals = deploy(screening | {"subgroups": "sex", "privacy.subgroup_values": "F"})
    report = hospitals.run()

    assert (report["privacy"]["epsilon"], report["privacy"]["delta"]) == (8, 1e-5)
    assert report["order"] == ["north", "east", "central"]
    assert report["summary"]["final_accuracy"] > 0.55
    assert hospitals.spent() == dict.fromkeys(NOTHING, 8)
    said = "This run spends epsilon 8 at central, east, north, where 8 is left. No other run will"
    assert any(note.startswith(said) for note in hospitals.notes)
    for site in NOTHING:
        sent = hospitals.sent(site)
        assert [e.kind for e in sent if not e.spent and e.kind not in FREE] == []
        assert {e.spent.patients for e in sent if e.spent} == {"all", "train", "validation", "test"}
        tables = [table for e in sent for table in e.header.get("tables", {}).values()]
        (told,) = (e.header for e in hospitals.sent(site, "query.describe"))
        counts = [told[split].values() for split in ("train", "validation", "test", "splits")]
        assert {count % 3 for table in tables + counts for count in table} == {0}
        assert told["joined"].endswith("-01-01")
        assert "Zq7" not in json.dumps([entry.header for entry in sent])

    with pytest.raises(InputError, match=r"Site 'north' has too little .* Nothing is left"):
        hospitals.run({"seed": 1, "privacy.epsilon": 1})
    assert "privacy budget (epsilon 8, delta 1e-05) has 0 left" in caplog.text
    assert hospitals.workspace.run_ids() == [report["run"]]


@pytest.mark.slow
def test_runs_add_up_and_the_refusal_names_what_would_fit(deploy):
    hospitals = deploy({"privacy.epsilon": 5})
    hospitals.run()
    # Gaussian noise adds up in squares, so more is left than 8 - 5.
    with pytest.raises(InputError, match=r"could take part with --set privacy.epsilon=5\.5\d\."):
        hospitals.run({"privacy.epsilon": 6})
    assert hospitals.spent() == dict.fromkeys(NOTHING, 5)
    hospitals.run({"privacy.epsilon": 5.5})
    assert all(7.9 < spent <= 8 for spent in hospitals.spent().values())


def test_a_run_that_fails_before_any_release_spends_nothing(deploy, caplog):
    hospitals = deploy()
    configure(hospitals.kits["north"], lambda kit: kit["privacy"].update(epsilon=4))
    for settings, reason in [
        ({}, "Site 'north' has too little .* privacy.epsilon=4"),
        ({"privacy.epsilon": "none"}, "has a privacy budget, and refuses a run without noise"),
        ({"privacy.epsilon": 2, "privacy.exact_counts": True}, "does not send exact counts"),
        ({"privacy.epsilon": 2, "positive": "pink"}, "negative names 'pink'"),
        ({"privacy.epsilon": 2, "privacy.classes": []}, "must list its classes"),
        ({"method": "dk-ddil"}, "has no private form"),
    ]:
        with pytest.raises(InputError, match=reason):
            hospitals.run(settings)
    assert 'Only the hospital can give that up, with epsilon = "none"' in caplog.text
    assert hospitals.spent() == NOTHING
    assert {entry.kind for site in NOTHING for entry in hospitals.sent(site)} <= {*FREE}


def test_no_setting_of_the_operator_loosens_a_kit(deploy):
    for kit in deploy({"privacy.epsilon": 50}).kits.values():
        configure(kit, lambda table: table.pop("privacy"))  # As in a kit from before budgets.
        assert app.Kit.open({"kit": str(kit)}).privacy.epsilon == 8


@pytest.mark.slow
def test_a_lost_reply_is_sent_again_as_it_was_and_the_server_learns_of_it(deploy):
    hospitals, lost = deploy(), set()

    def lossy(message, context):
        reply, step = app.app(message, context), asked(message)
        key = step["kind"], step.get("stage")
        if not is_at(context, "east") or key in lost:
            return reply
        lost.add(key)
        if key == ("evaluate.test", 2):
            raise KeyboardInterrupt
        return Message(Error(ErrorCode.MESSAGE_UNAVAILABLE), reply_to=message)

    hospitals.client = lossy
    with pytest.raises(KeyboardInterrupt):
        hospitals.run()
    report = hospitals.resume()

    noisy = [entry for entry in hospitals.sent("east") if entry.spent]
    steps = Counter((entry.kind, entry.stage) for entry in noisy)
    assert min(steps.values()) == 2
    assert len({entry.sha256 for entry in noisy}) == len(steps)
    assert sum(not entry.spent.repeated for entry in noisy) == len(steps)
    assert hospitals.spent() == dict.fromkeys(NOTHING, 8)
    for site, totals in report["ledgers"].items():
        assert totals["messages"] == Counter(entry.kind for entry in hospitals.sent(site))
        sizes = {k: sum(e.bytes for e in hospitals.sent(site, k)) for k in totals["messages"]}
        assert totals["bytes"] == sizes
    assert report["ledgers"].keys() == NOTHING.keys()


@pytest.mark.slow
def test_sites_withdraw_and_join_within_the_epsilon_of_the_first_run(deploy):
    hospitals = deploy()
    first = hospitals.run()
    places, launcher = hospitals.options(), hospitals.launcher
    without = hospitals.report(withdraw(None, "east", places, launcher, retrain=True))
    assert (without["order"], without["change"]["trained"]) == (["north", "central"], [])
    assert without["stages"][0]["sites"]["north"] == first["stages"][0]["sites"]["north"]

    again = hospitals.report(join(None, "east", places, launcher))
    assert again["order"] == ["north", "central", "east"]
    assert [e.spent.repeated for e in hospitals.sent("east", "train.round")] == [False, True]
    assert hospitals.spent() == dict.fromkeys(NOTHING, 8)


def test_a_server_that_asks_for_the_same_patients_again_gets_nothing(deploy):
    hospitals, trained = deploy(), []

    def greedy(message, context):
        reply = app.app(message, context)
        if (step := asked(message)).pop("kind") == protocol.Train.kind:
            for change in ({"round": 2}, {"run": "other", "origin": None}):
                message.content["header"]["json"] = json.dumps(step | change)
                trained.append(app.app(message, context).content["failure"]["json"])
            raise KeyboardInterrupt
        return reply

    hospitals.client = greedy
    with pytest.raises(KeyboardInterrupt):
        hospitals.run()
    assert [json.loads(text)["code"] for text in trained] == ["spent", "account"]
    assert hospitals.spent()["north"] == 8


@pytest.mark.parametrize("harm", ["damaged", "deleted"])
def test_a_site_without_its_account_sends_nothing(deploy, harm, caplog):
    hospitals = deploy({"privacy.epsilon": 2, "evaluation.every": 3})
    hospitals.run()
    account = hospitals.kits["north"] / "account"
    if harm == "deleted":
        shutil.rmtree(account)
    else:
        text = (account / FILE_NAME).read_text()
        (account / FILE_NAME).write_text(text.replace('"cost":0.', '"cost":0.0'))
    with pytest.raises(RunError, match="Site 'north' has no sound record"):
        hospitals.run()
    assert "from a backup" in caplog.text


@pytest.mark.slow
def test_a_hospital_that_gives_up_noise_still_sends_no_small_count(deploy):
    hospitals = deploy({"privacy.epsilon": "none", "positive": "red", "train.epochs": 1})
    loosened = {"privacy": {"epsilon": "none"}}
    for kit in hospitals.kits.values():
        configure(
            kit, lambda table: table.update(loosened, site=table["site"] | {"min_class_size": 7})
        )
    report = hospitals.run()
    assert report["privacy"]["epsilon"] is None
    assert report["summary"]["final_accuracy"] > 0.8
    for site in NOTHING:
        (told,) = (entry.header for entry in hospitals.sent(site, "query.describe"))
        tables = [t for e in hospitals.sent(site) for t in e.header.get("tables", {}).values()]
        counts = [told[split].values() for split in ("train", "validation", "test", "splits")]
        assert min({count for table in tables + counts for count in table} - {0}) >= 7
        assert told["joined"] == {"north": "2015", "east": "2019"}.get(site, "2022") + "-01-01"


def test_an_older_copy_of_the_account_refunds_nothing(deploy, tmp_path):
    hospitals = deploy({"privacy.epsilon": 3, "evaluation.every": 3})
    account = hospitals.kits["north"] / "account"

    def backing_up(message, context):
        if asked(message)["kind"] == protocol.Train.kind and not (tmp_path / "old").exists():
            shutil.copytree(account, tmp_path / "old")
        return app.app(message, context)

    hospitals.client = backing_up
    hospitals.run()
    shutil.copytree(tmp_path / "old", account, dirs_exist_ok=True)
    with pytest.raises(RunError, match="Site 'north' has no sound record"):
        hospitals.run()


def test_a_list_of_classes_that_misfits_spends_nothing_on_training(deploy, simulate, crowd):
    hospitals = deploy()
    with pytest.raises(InputError, match=r"Over a quarter of the cases at .*north"):
        hospitals.run({"privacy.classes": ["benign", "malignant"]})
    assert max(hospitals.spent().values()) < 2
    for listed, reason in [
        (["blue", "gren", "red"], "Did you mean 'green'"),
        (["benign", "malignant"], "names none of the classes"),
    ]:
        with pytest.raises(InputError, match=reason):
            simulate(crowd, {"privacy.epsilon": 8, "privacy.classes": listed})


@pytest.mark.slow
def test_no_listed_class_counts_as_healthy_unasked(deploy):
    hospitals = deploy({"positive": "red", "evaluation.every": 3})
    listed = ["blue", "green", "red"]
    with pytest.raises(InputError, match="Nothing says whether 'melanoma'"):
        hospitals.run({"privacy.classes": [*listed, "melanoma"]})
    screening = hospitals.run()["details"]["pooled"]["screening"]
    assert screening["threshold"] is None
    assert "too rough" in screening["undefined"]["threshold"]
    withdraw(None, "central", hospitals.options(), hospitals.launcher, retrain=True)
    longer = hospitals.options({"privacy.classes": [*listed, "akiec"]})
    with pytest.raises(InputError, match="Nothing says whether 'akiec'"):
        join(None, "central", longer, hospitals.launcher)
