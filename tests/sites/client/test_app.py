"""A deployed site's ClientApp, given messages directly: what it allows and what it refuses."""

import os

import numpy as np
import pytest
from flwr.app import Array

from fedsim import protocol
from fedsim.admission import check_federation
from fedsim.errors import InputError
from fedsim.settings.sections import Settings
from server.deploy.setup.deployment import Deployment
from sites.client import ledger
from sites.client.kit import Kit
from sites.client.site import Site
from tests.helpers import EXACT, loosen, set_flags
from tests.sites.client.asking import ask, configure, describe, said


@pytest.mark.parametrize("key", ["backbone.name", "zero_shot.model", "zero_shot.weights", "method"])
def test_the_server_cannot_name_a_path(kit, tiny, tmp_path, monkeypatch, key):
    monkeypatch.setattr(Site, "__init__", lambda *_: pytest.fail("the site set to work"))
    for settings in ({key: str(tmp_path)}, {key: [str(tmp_path)]}):
        assert said(ask(kit, describe(tiny | settings)))["code"] == "not_allowed"


def test_the_server_cannot_read_a_column_that_the_site_has_not_listed(kit, tiny):
    for settings in ({"subgroups": ["acquired"]}, {"subgroups": "acquired"}):
        assert said(ask(kit, describe(tiny | settings)))["code"] == "not_allowed"
    configure(kit, lambda table: table.update(subgroups=["acquired"]))
    assert said(ask(kit, describe(tiny | settings)))["subgroups"] == ["acquired"]


def test_a_model_is_loaded_from_where_the_site_says(kit, tiny, tiny_weights):
    expected = said(ask(kit, describe(tiny)))["software"]
    (kit / "weights").symlink_to(tiny_weights)
    configure(kit, lambda table: table.update(models={"maker/model": "weights"}))
    assert said(ask(kit, describe(tiny | {"backbone.name": "maker/model"})))["software"] == expected


def test_a_sites_file_of_clip_weights_gets_the_activation_of_the_tag(kit, tiny):
    (kit / "clip.pt").touch()
    listed = {"ViT-B-32": "ViT-B-32", "openai": "clip.pt", "laion2b_s34b_b79k": "clip.pt"}
    configure(kit, lambda table: table["models"].update(listed))
    for tag, name in (("openai", "ViT-B-32-quickgelu"), ("laion2b_s34b_b79k", "ViT-B-32")):
        asked = tiny | {"zero_shot.model": "ViT-B-32", "zero_shot.weights": tag}
        used = Kit.open({"kit": kit}).resolve(asked).zero_shot
        assert (used.model, used.weights) == (name, str(kit / "clip.pt"))


def test_a_method_file_runs_only_once_the_site_has_listed_it(command, federation, tiny, tmp_path):
    code = "from fedsim.methods.routed.classes import Routed\nclass Mine(Routed): ...\n"
    (tmp_path / "mine.py").write_text(code)
    flags = set_flags(tiny | EXACT | {"method": "mine.py:Mine"})
    command("deploy", "init", "own", "--data", federation, "--address", "localhost:1", *flags)
    kit, planned = tmp_path / "own/kits/north", Deployment(tmp_path / "own").read().settings
    configure(kit, loosen)
    planned["privacy.epsilon"] = None  # As a run records it.
    assert planned["method"] == f"{tmp_path / 'mine.py'}:Mine"
    assert said(ask(kit, describe(planned)))["code"] == "not_allowed"

    (tmp_path / "mine.py").rename(kit / "read.py")
    configure(kit, lambda table: table["models"].update({"mine.py:Mine": "read.py:Mine"}))
    assert said(ask(kit, describe(planned)))["software"]["method"]


def test_a_dry_run_does_not_run_a_method_file_that_only_the_settings_name(kit, command):
    (kit / "sent.py").write_text(f"open({str(kit / 'ran')!r}, 'w')")
    configure(kit, lambda table: table["settings"].update(method=f"{kit / 'sent.py'}:Mine"))
    shown = command("site", "serve", kit, "--dry-run", "--device", "cpu")
    assert (shown.code, "list it with its source" in shown.err) == (2, True)
    assert not (kit / "ran").exists()


def test_planned_settings_that_do_not_act_stop_no_dry_run_and_no_new_kit(kit, command):
    configure(kit, lambda table: table["settings"].update(method="simplecil"))
    assert "'simplecil', this would" in command("site", "serve", kit, "--dry-run").out
    server = Deployment(kit.parents[1])
    server.write(server.read().model_copy(update={"settings": Kit.open({"kit": kit}).settings}))
    assert command("deploy", "add", server.folder, "west").code == 0


def test_a_sites_aliases_may_have_capitals(kit, tiny):
    configure(kit, lambda table: table["site"].update(aliases={"RED": "Crimson "}))
    assert sorted(said(ask(kit, describe(tiny)))["train"]) == ["crimson", "green"]


@pytest.mark.skipif(os.name == "nt", reason="it has no such permissions")
def test_a_cache_folder_that_was_made_beforehand_is_closed_to_others(kit, tiny):
    (kit / "made").mkdir(mode=0o755)
    configure(kit, lambda table: table.update(cache="made"))
    ask(kit, describe(tiny))
    assert (kit / "made").stat().st_mode & 0o077 == 0


def test_a_dry_run_without_weights_points_to_the_kit(kit, command):
    configure(kit, lambda table: table.update(models=dict.fromkeys(table["models"], str(kit))))
    shown = command("site", "serve", kit, "--dry-run", "--device", "cpu")
    assert (shown.code, "under [models]" in shown.err) == (2, True)


def test_a_floor_that_a_run_cannot_lower_is_named_as_the_sites(kit, tiny):
    configure(kit, lambda table: table["site"].update(min_class_size=50))
    description = protocol.Description.model_validate(said(ask(kit, describe(tiny))))
    with pytest.raises(InputError, match="ask north to lower the site's own"):
        check_federation({"north": description}, Settings())


def test_a_dry_run_refuses_what_a_run_would(kit, command):
    configure(kit, lambda table: table["site"].update(min_class_size=50))
    shown = command("site", "serve", kit, "--dry-run", "--device", "cpu")
    assert (shown.code, "ask north to lower the site's own" in shown.err) == (2, True)


@pytest.mark.skipif(os.name == "nt", reason="it has no such permissions")
def test_the_key_and_the_ledger_of_an_unpacked_kit_are_closed_to_others(kit, tiny, command):
    ask(kit, describe(tiny))
    (kit / "site.key").chmod(0o644)
    command("site", "serve", kit, "--wait", "0")
    assert [(kit / name).stat().st_mode & 0o077 for name in ("site.key", "ledger.jsonl")] == [0, 0]


def test_the_sites_floor_overrules_the_servers(kit, tiny):
    configure(kit, lambda table: table["site"].update(min_class_size=8))
    description = said(ask(kit, describe(tiny | {"min_class_size": 1})))
    assert protocol.Description.model_validate(description).taught == ["red"]


def test_malformed_requests_are_refused(kit, tiny):
    good = describe(tiny)
    for header, arrays in [
        ("not JSON", None),
        (good.replace('"one"', '"../../elsewhere"'), None),
        (good + " " * protocol.MAX_HEADER_BYTES, None),
        (good, {"a": Array(np.array([np.nan]))}),
        (good, {"a": Array(np.array(["text"]))}),
        (good, {"a": Array("float32", (1,), "numpy.ndarray", b"no array")}),
    ]:
        assert said(ask(kit, header, arrays))["code"] == "bad_request"


def test_a_dry_run_without_a_server_names_the_address_and_still_shows_it(kit, command):
    shown = command("site", "serve", kit, "--dry-run", "--device", "cpu")
    assert shown.code == 1
    assert "Cannot reach 127.0.0.1:" in shown.err
    assert "head.final.scatter [1176]" in shown.out
    assert "new model's score on the validation cases: metric, before, after" in shown.out
    assert not list(ledger.read(kit))


def test_erasing_in_a_cache_that_knows_no_run_is_warned_of(kit, tiny, command, tmp_path):
    said(ask(kit, describe(tiny)))
    erase = ("erase", "--data", kit, "--patient", "red3")
    assert "knows no run of north" in command(*erase, "--cache", tmp_path / "wrong").err
    assert "knows no run" not in command(*erase).err


def test_serving_gives_up_on_a_closed_port(kit, command):
    served = command("site", "serve", kit, "--wait", "0")
    assert (served.code, served.err.count("Cannot reach 127.0.0.1:")) == (1, 1)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda kit: (kit / "site.toml").unlink(), "holds no site.toml"),
        (lambda kit: (kit / "site.key").unlink(), "Make one with 'fedsim site key'"),
        (lambda kit: (kit / "site.key").write_text("x"), "not an ECDSA key"),
        (lambda kit: (kit / "ca.crt").write_text("x"), "is no certificate"),
        (lambda kit: configure(kit, lambda t: t.update(server="nowhere")), "is not HOST:PORT"),
        (lambda kit: configure(kit, lambda t: t.update(colour=1)), "colour is not a known key"),
        (lambda kit: configure(kit, lambda t: t["site"].update(path="gone")), "with --data"),
        (lambda kit: configure(kit, lambda t: t["site"].update(peers=[])), "peers"),
    ],
)
def test_a_bad_kit_is_explained(kit, command, spoil, message):
    spoil(kit)
    served = command("site", "serve", kit, "--wait", "0")
    assert served.code == 2
    assert message in served.err
