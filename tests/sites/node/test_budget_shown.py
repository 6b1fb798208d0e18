"""What `check`, the dry run and the ledger tell a hospital of its privacy budget."""

import json
import re
import shutil

import pytest

from fedsim import protocol
from fedsim.methods.resolving import resolve_settings
from sites.client import ledger
from sites.client.kit import Kit
from sites.client.site import release_backbone
from tests.helpers import free_port, set_flags, write_masked_federation, write_site
from tests.sites.client.asking import ask, configure, said

SCOPE = protocol.Scope(sites=["north"], groups=["north"], classes=["green", "red"])


@pytest.fixture
def kit(command, federation, tiny, tmp_path):
    flags = set_flags(tiny | {"privacy.classes": SCOPE.classes, "privacy.epsilon": 4})
    address = f"127.0.0.1:{free_port()}"
    command("deploy", "init", "server", "--data", federation, "--address", address, *flags)
    command("site", "key", "server/kits/north")
    yield tmp_path / "server" / "kits" / "north"
    release_backbone()


def plan(kit, **privacy):
    changes = {f"privacy.{key}": value for key, value in privacy.items()}
    configure(kit, lambda table: table["settings"].update(changes))


def allow(kit, **privacy):
    configure(kit, lambda table: table["privacy"].update(privacy))


def run(kit, name="one", *, train=True):
    settings = resolve_settings(Kit.open({"kit": kit}).plan()).model_dump(mode="json")
    fields = {"run": name, "settings": settings, "data": {}}
    requests = [protocol.Consent(**fields), protocol.Describe(**fields)]
    requests += [protocol.Train(**fields, stage=1, scope=SCOPE, round=1)] * train
    replies = [said(ask(kit, each.model_dump_json(), kind=each.kind)) for each in requests]
    assert not any("code" in reply for reply in replies)
    return replies


def dry_run(command, kit):
    return command("site", "serve", kit, "--dry-run", "--device", "cpu")


def checked(command, *arguments):
    return json.loads(command("check", *arguments, "--json").out)


def test_a_dry_run_spends_nothing_and_shows_what_a_run_then_sends(kit, command):
    shown = dry_run(command, kit).out
    assert not (kit / "account").exists()
    assert not (kit / ledger.FILE_NAME).exists()
    offer, *_ = run(kit)
    sent = [f"{k} {v.shape}" for entry in ledger.read(kit) for k, v in entry.tensors.items()]
    assert sorted(re.findall(r"^  (\S+ \[[\d, ]+\])$", shown, re.MULTILINE)) == sorted(sent)
    for key in offer.keys() - {"content", "data", "sum_key"}:
        assert f"  {key}: {json.dumps(offer[key])}\n" in shown
    assert f"Another could then have epsilon {offer['budget_after']:g}." in shown
    assert "test patients, with noise: outcomes [2, 2]" in shown
    assert "under 100 patients: north (22)" in shown


def test_the_account_decides_what_is_left(kit, command):
    foretold = checked(command, kit)["privacy"]
    assert (foretold["epsilon"], foretold["left"], foretold["refused"]) == (4, 8, False)
    run(kit)
    assert checked(command, kit)["privacy"]["left"] == foretold["left_after"] < 8
    plan(kit, epsilon=8)
    for shown in (command("check", kit), dry_run(command, kit)):
        assert (shown.code, f"has {foretold['left_after']:g} left" in shown.err) == (2, True)
    assert checked(command, kit, "--set", "privacy.epsilon=1")["can_run"]


def test_a_plan_without_noise_is_refused_unless_the_hospital_allows_it(kit, command):
    plan(kit, epsilon="none")
    for shown in (command("check", kit), dry_run(command, kit)):
        assert (shown.code, "asks for no noise" in shown.err) == (2, True)
    allow(kit, epsilon="none")
    for shown in (command("check", kit).out, dry_run(command, kit).out):
        assert "It has no privacy guarantee" in shown
        assert "Noise drowns" not in shown
    assert "test patients, rounded: outcomes" in shown


@pytest.mark.parametrize(
    ("classes", "warning"),
    [([], "have no privacy.classes"), (["red", "blue"], "privacy.classes does not name green")],
)
def test_both_tell_of_a_class_list_that_will_not_do(kit, command, classes, warning):
    plan(kit, classes=classes)
    assert warning in command("check", kit).out
    assert warning in dry_run(command, kit).out


def test_checking_a_kit_reads_its_data_and_refuses_an_unknown_setting(kit, command, tmp_path):
    write_site(tmp_path / "more", {"red": 70, "green": 40})
    found = checked(command, kit, "--data", "more")
    assert (found["sites"]["north"]["patients"], found["privacy"]["cautions"]) == (110, [])
    assert "Did you mean 'privacy.epsilon'" in command("check", kit, "--set", "privacy.eps=1").err


def test_a_federation_is_told_what_deploying_it_would_spend(federation, command, kit):
    def privacy(*settings):
        return checked(command, federation, *(f"--set=privacy.{s}" for s in settings))["privacy"]

    assert [privacy()[key] for key in ("epsilon", "left", "left_after")] == [8, 8, 0]
    assert privacy("epsilon=4")["left_after"] == checked(command, kit)["privacy"]["left_after"]
    for setting in ("epsilon=9", "epsilon=none", "exact_counts=true"):
        assert privacy(setting)["refused"]
    plain = command("check", federation).out
    assert "Privacy: Deployed, a run would spend all of each hospital's default budget" in plain
    assert "Warning: Noise drowns" not in plain
    noisy = command("check", federation, "--set", "privacy.epsilon=9")
    assert (noisy.code, "Warning: Noise drowns" in noisy.out) == (0, True)


def test_check_says_where_the_guarantee_is_not_for_each_patient(command, tmp_path):
    cautions = checked(command, write_masked_federation(tmp_path / "masks"))["privacy"]["cautions"]
    assert "no patient id at east (20), north (20)" in cautions[1]


def test_the_ledger_shows_what_was_spent_and_on_what(kit, command):
    allow(kit, epsilon=4)
    run(kit)
    run(kit)
    shown = command("site", "ledger", kit).out
    rows = re.findall(r"[0-9a-f]{12} +(\S+) +(\S+) +[\d,]+$", shown, re.MULTILINE)
    first = [("-", "free"), ("all", "6.0%"), ("train", "94.0%")]
    assert rows == [*first, ("-", "free"), ("all", "repeat"), ("train", "repeat")]
    assert re.search(r"^one +6 +2 +0 +100.0% +6.0% +6.0% +4.00$", shown, re.MULTILINE)
    assert "epsilon 4.00, of a budget of epsilon 4, delta 1e-05. Nothing is left." in shown
    assert "No message that needs noise has ever left without it." in shown
    entries = json.loads(command("site", "ledger", kit, "--json").out)
    assert [entry["spent"]["patients"] for entry in entries[1:3]] == ["all", "train"]

    shutil.rmtree(kit / "account")
    lost = command("site", "ledger", kit)
    assert (lost.code, "train.round" in lost.out, "more than its account" in lost.err) == (
        2,
        True,
        True,
    )


def test_the_ledger_counts_what_no_budget_covers_in_any_run(kit, command):
    run(kit, train=False)
    allow(kit, epsilon="none")
    plan(kit, epsilon="none")
    run(kit, "two", train=False)
    allow(kit, epsilon=8)
    shown = command("site", "ledger", kit, "--run", "one").out
    assert "Messages: 2," in shown
    assert "ever left without noise: 1, in two. No budget covers them." in shown
