"""`fedsim deploy`: the files that it writes, and what it refuses."""

import csv
import json
import os
import re
import shutil
import socket
import tomllib
from functools import partial
from itertools import cycle
from pathlib import Path
from string import Template

import pytest
import tomli_w
import yaml
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store

import fedsim
from fedsim.errors import InputError
from fedsim.hosting import keys
from fedsim.methods.resolving import resolve_settings
from fedsim.settings.sections import Settings
from server.coordination.coordinator import server_app
from server.deploy.attempt import AbandonedError, Attempt
from server.deploy.link.control import FLOWER_APP
from server.deploy.runtime import Deployed, OnGrid
from server.deploy.setup.compose_files import Project
from server.deploy.setup.deployment import Deployment
from server.deploy.setup.plan import Plan
from server.embedded import Embedded
from server.planning.options import Options
from server.progress import Listener
from server.runs import launch
from server.store.workspace import Workspace
from server.transport.local_grid import run_locally
from sites.client.app import create_app as create_client
from sites.client.kit import Kit
from sites.client.site import release_backbone
from sites.demos.hospitals import HOSPITALS
from tests.helpers import EXACT, ROOT, free_port, set_flags, start_python, write_site, write_table

ODD_NAMES = ["St. Mary's: ${HOME} #2", "st mary s home 2", "東京 [red]", "superlink", "Aux"]


@pytest.fixture
def deployment(command, tmp_path):
    sites = [word for name in ODD_NAMES for word in ("--site", name)]
    options = ["--address", "fedsim.example.org:443", "--control-port", free_port(), "--make-keys"]
    assert command("deploy", "init", "trial", *sites, *options).code == 0
    return Deployment(tmp_path / "trial")


def test_each_site_gets_a_kit_with_its_own_registered_key(deployment, tmp_path):
    registered = deployment.read().registered()
    kits = [Kit.open({"kit": kit, "data": tmp_path}) for kit in deployment.folder.glob("kits/*")]
    assert sorted(kit.site.name for kit in kits) == sorted(ODD_NAMES)
    for kit in kits:
        public = keys.read_private_key(kit.key).public_key()
        assert registered[keys.public_pem(public)] == kit.site.name
        assert kit.folder.name != "aux"  # It could not be unpacked on Windows.
        assert {path.name for path in kit.folder.iterdir()} == {"site.toml", "site.key", "ca.crt"}
    for secret in deployment.folder.rglob("*.key"):
        assert os.name == "nt" or secret.stat().st_mode & 0o077 == 0


def test_all_that_a_federation_says_of_a_site_travels_in_its_kit(command, federation, tmp_path):
    north = {
        "joined": "2019",
        "group": "coast",
        "min_class_size": 4,
        "series": "venous",
        "encoding": "windows-1251",
        "ids_in_names": False,
        "table": "labels.csv",
        "aliases": {"красный": "red"},
        "columns": {"patient_id": ""},
        "structures": {"cyst": "#ff0000", "background": 255},
    }
    table = {"aliases": {"vert": "green"}, "sites": {"north": north}}
    (federation / "federation.toml").write_text(tomli_w.dumps(table), encoding="utf-8")
    assert command("deploy", "init", "trial", "--data", federation, "--address", "a:1").code == 0
    for site in Embedded.open(Options(data=federation)).sites:
        floor = {"min_class_size": 4 if site.name == "north" else Settings().min_class_size}
        kit = Kit.open({"kit": tmp_path / "trial" / "kits" / site.name})
        assert kit.site.model_dump() == site.model_dump() | floor


def test_the_certificate_is_for_the_address_that_sites_dial(deployment):
    authority, certificate = (
        x509.load_pem_x509_certificate((deployment.folder / name).read_bytes())
        for name in ("ca.crt", "server.crt")
    )
    policy = PolicyBuilder().store(Store([authority]))
    chain = policy.build_server_verifier(x509.DNSName("fedsim.example.org")).verify(certificate, [])
    assert chain == [certificate, authority]


@pytest.mark.parametrize("flags", [[], ["--own-keys"]])
def test_each_hospital_makes_its_own_key(command, tmp_path, flags):
    made = command("deploy", "init", "trial", "--site", "a", "--address", "host:1", *flags)
    added = command("deploy", "add", "trial", "west", *flags)
    assert "fedsim site key KIT" in made.out
    assert "fedsim deploy add trial west --key" in added.out
    assert not list(tmp_path.glob("trial/kits/*/*.key"))
    assert command("site", "key", "trial/kits/b").code == 2
    line = command("site", "key", "trial/kits/a").out
    assert command("site", "key", "trial/kits/a").out == line
    Path("a.pub").write_text(line, encoding="utf-16")
    again = command("deploy", "add", "trial", "west", "--make-keys")
    assert (again.code, "fedsim site key KIT > site.pub" in again.err) == (2, True)
    mistyped = command("deploy", "add", "trial", "Wesst", "--key", "a.pub")
    assert (mistyped.code, "Did you mean 'west'" in mistyped.err) == (2, True)
    assert command("deploy", "add", "trial", "a", "--key", "a.pub").code == 0
    assert Deployment(tmp_path / "trial").read().sites == {"a": line.strip(), "west": ""}
    assert command("site", "key", "trial/kits/a", "--replace").out != line


def test_mistakes_are_explained_and_change_nothing(command, deployment, federation):
    Path("taken.pub").write_text(deployment.read().sites["superlink"])
    Path("mine").mkdir()
    for name in ("plan.json", "compose.yaml"):
        Path("mine", name).write_text("{}")
    private, before = "trial/kits/superlink/site.key", deployment.read()
    new = ["init", "new", "--address"]
    for arguments, message in [
        (["init", "trial", "--address", "host:1", "--site", "a"], "is not empty"),
        ([*new, "https://host", "--site", "a"], "is not HOST:PORT"),
        ([*new, "host:8000", "--site", "a"], "is for control"),
        ([*new, "host:1"], "either with --site"),
        ([*new, "host:1", "--site", "a", "--site", "a"], "named twice"),
        ([*new, "host:1", "--site", "a\nb"], "cannot be a site's name"),
        ([*new, "host:1", "--site", "a", "--set", "train.epoch=1"], "Did you mean"),
        (["add", "trial", "superlink"], "is a site already"),
        (["add", "trial", "b", "--key", "taken.pub"], "have the same key"),
        (["add", "trial", "b", "--key", private], "a public key is one line"),
        (["remove", "trial", "superlynk"], "Did you mean 'superlink'"),
        (["serve", federation], "holds no deployment.toml"),
        (["compose", federation, "--to", federation / "out"], "would count as a site"),
        (["compose", federation, "--to", "trial"], "holds other files"),
        (["compose", federation, "--to", "mine"], "holds other files"),
        (["add", "trial", "b", "--key", "taken.pub", "--make-keys"], "either --key or"),
        (["compose", federation, "--to", "taken.pub"], "is a file"),
        (["compose", federation, "--set", "method=pooled"], "only a simulation"),
        ([*new, "host:1", "--site", "a", "--set", "method=pooled"], "only a simulation"),
    ]:
        refused = command("deploy", *arguments)
        assert (refused.code, message in refused.err) == (2, True), refused.err
        assert "PRIVATE KEY" not in refused.err
    assert deployment.read() == before
    assert not Path("new").exists()
    assert len(list(deployment.folder.glob("kits/*"))) == len(ODD_NAMES)


def test_a_port_in_use_is_explained(command, deployment):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        served = command("deploy", "serve", "trial", "--listen", address)
    assert (served.code, f"Cannot listen on {address}" in served.err) == (2, True)


def test_a_superlink_that_is_not_there_is_named_at_once(command, deployment, federation, workspace):
    address = f"127.0.0.1:{free_port()}"
    for arguments, message in [
        ([address, "--data", federation], f"No SuperLink answers at {address}"),
        (["trial"], "must list its classes"),
        (["trial", "--set", "privacy.classes=a"], "Start it with 'fedsim deploy serve'"),
        (["trial", "--data", federation], "Leave out --data"),
        (["trial", "--set", "privacy.classes=a", "--device", "cpu"], "Leave out --device"),
        (["trial", "--method", "pooled"], "only a simulation"),
        (["nowhere"], "needs HOST:PORT or the folder"),
    ]:
        refused = command("run", "--superlink", *arguments)
        assert (refused.code, message in refused.err) == (2, True), refused.err
    assert Workspace(workspace).run_ids() == []


def test_a_deployments_settings_act_wherever_the_runs_method_has_a_use_for_them(deployment):
    def in_force(stored, given):
        deployment.write(deployment.read().model_copy(update={"settings": stored}))
        own = Deployed.open(Options(superlink=str(deployment.folder), values=given)).settings
        assert (own.pop("privacy.epsilon"), own.pop("privacy.exact_counts")) == (8, False)
        return own

    epochs, untrained = {"train.epochs": 2}, {"method": "simplecil"}
    assert in_force(epochs | untrained, {}) == untrained
    assert in_force(epochs | untrained, {"method": "routed"}) == epochs | untrained
    assert in_force(epochs, untrained) == {}
    assert in_force({"train.epoch": 2}, {}) == {"train.epoch": 2}  # For the run to refuse.


def test_progress_and_errors_cross_from_the_serverapp(tmp_path):
    heard = []
    listener = Listener()
    listener.note = listener.advanced = heard.append
    with Attempt.submit(tmp_path) as ours:
        theirs = Attempt(tmp_path, ours.token)

        def drive():
            with theirs.drive() as recorder:
                assert ours.is_driven()
                recorder.note("two\nlines")
                recorder.advanced(1.5)
                raise InputError("as it was worded")

        with pytest.raises(InputError):
            drive()
        with pytest.raises(InputError, match=r"^as it was worded$"):
            ours.replay(listener)
    assert heard == ["two\nlines", 1.5]
    with pytest.raises(AbandonedError):
        theirs.check_wanted()


def test_the_sites_cross_from_the_serverapp_as_descriptions(federation, tiny, tmp_path):
    asked = [(resolve_settings(tiny), ())]
    (described,) = Embedded.open(Options(data=federation)).describe(asked, "cpu")
    sites = list(described.values())
    heard, listener = [], Listener()
    listener.planned = lambda *values: heard.append(values)
    with Attempt.submit(tmp_path) as ours:
        with Attempt(tmp_path, ours.token).drive() as recorder:
            recorder.planned(sites, 1.0, 2.5)
        ours.replay(listener)
    assert sites
    assert heard == [(sites, 1.0, 2.5)]
    assert ours.finished


def test_pyproject_describes_the_app_that_is_submitted():
    table = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    assert table["project"]["version"] == fedsim.__version__
    assert table["tool"]["flwr"]["app"] == FLOWER_APP | {"fab-exclude": ["*"]}


def test_the_repositorys_compose_files_are_the_generated_ones():
    plan = Plan.of_names("demo", [hospital.name for hospital in HOSPITALS], {})
    hospitals = {f"hospital-{name}": {} for name in plan.slugs().values()}
    project = Project("fedsim", ".", "lesions", "lesions", {}, hospitals, {}, {})
    for name, text in project.files().items():
        if os.environ.get("UPDATE_COMPOSE"):
            (ROOT / name).write_text(text, encoding="utf-8")
        assert (ROOT / name).read_text(encoding="utf-8") == text, "Run with UPDATE_COMPOSE=1."


@pytest.mark.skipif(os.name == "nt", reason="the names cannot be folders there")
def test_a_users_compose_file_mounts_each_sites_data_at_that_site_alone(command, tiny, tmp_path):
    for name in ODD_NAMES:
        write_site(tmp_path / "mine" / name, {"red": 10, "green": 10})
    assert command("deploy", "compose", "mine", *set_flags(tiny)).code == 0
    out = tmp_path / "fedsim-compose"
    services = yaml.safe_load((out / "compose.yaml").read_text(encoding="utf-8"))["services"]

    readers = {}
    for service, entry in services.items():
        for mount in filter(lambda mount: isinstance(mount, dict), entry["volumes"]):
            assert mount["read_only"]
            assert "$" not in mount["source"].replace("$$", "")
            readers.setdefault(Path(mount["source"].replace("$$", "$")), []).append(service)
    own = [readers.pop(tmp_path / "mine" / name) for name in ODD_NAMES]
    hospitals = [[service] for service in services if service.startswith("hospital-")]
    assert sorted(own) == sorted(hospitals)
    assert set(readers) == {out / "plan.json", Path(tiny["backbone.name"])}
    assert [name for name, entry in services.items() if "ports" in entry] == ["dashboard"]

    plan = json.loads((out / "plan.json").read_text(encoding="utf-8"))
    assert str(tmp_path.parent) not in json.dumps(plan)
    assert (out / "image" / "sites" / "client" / "app.py").is_file()
    assert (out / "image" / "Dockerfile").is_file()


@pytest.mark.parametrize("path", ["/a: b #$c ${D}", "/'\"\\ [x], *y", "/東京\x85", "/a\n\nb:\n"])
def test_a_compose_file_keeps_any_path_and_compose_finds_no_variable_in_it(path):
    project = Project("p", ".", "demo", "12e34", {}, {"hospital": {path: path}}, {}, {})
    service = yaml.safe_load(project.files()["compose.yaml"])["services"]["hospital"]
    mount = service["volumes"][0]
    assert [Template(mount[end]).substitute() for end in ("source", "target")] == [path, path]


def test_a_compose_project_starts_anew_only_once_its_data_has_changed(command, federation):
    def written():
        assert command("deploy", "compose", federation).code == 0
        return [Path("fedsim-compose", name).read_bytes() for name in ("plan.json", "compose.yaml")]

    first, table = written(), federation / "north" / "labels.csv"
    assert written() == first
    table.write_text(table.read_text().replace(",red,", ",green,", 1))
    assert not set(written()) & set(first)


@pytest.fixture(params=[["compose", "--to", "out"], ["init", "out", "--address", "a:1", "--data"]])
def deploy(request, command, federation):
    """Each command that has every site's folder."""
    return lambda *flags: command("deploy", *request.param, federation, *flags)


def test_copies_that_sites_would_put_on_different_sides_are_refused(deploy, federation):
    rows = write_site(federation / "west", {"red": 12})
    for row in rows:
        shutil.copy(federation / "north" / row["file"], federation / "west" / row["file"])
        row["patient_id"] += "-other"
    write_table(federation / "west" / "labels.csv", rows)
    refused = deploy()
    assert (refused.code, "Keep each picture at one site" in refused.err) == (2, True)
    assert re.search(r"north/(\S+) \((\w+)\) = west/\1 \((?!\2)", refused.err)
    assert not Path("out").exists()
    for site in ("north", "west"):
        with (federation / site / "labels.csv").open(encoding="utf-8") as table:
            rows = list(csv.DictReader(table))
        sides = cycle(["train", "train", "train", "train", "validation", "test"])
        write_table(
            federation / site / "labels.csv", [row | {"split": next(sides)} for row in rows]
        )
    assert deploy().code == 0


def test_settings_are_held_against_the_data_as_in_a_run(deploy, federation):
    assert "positive names 'rde'" in deploy("--set", "positive=rde").err
    (federation / "federation.toml").write_text("[settings]\nimage.window = [40, 400]")
    assert "image.window would do nothing" in deploy().err
    (federation / "federation.toml").write_text("[settings]\ntrain.epochs = 2")
    assert deploy("--set", "method=simplecil", "--set", "backbone.name=not/fetched").code == 0


def test_a_deployed_run_refuses_the_deployments_idle_settings_too(
    command, federation, tiny, workspace, tmp_path
):
    names, flags = ("north", "east"), set_flags(tiny | EXACT | {"image.window": [40, 400]})
    sites = [word for name in names for word in ("--site", name)]
    assert command("deploy", "init", "trial", *sites, "--address", "a:1", *flags).code == 0
    nodes = {
        site.name: {"site": site.model_dump_json(), "cache": str(tmp_path), "device": "cpu"}
        for site in Embedded.open(Options(data=federation)).only(list(names)).sites
    }

    def drive(*run):
        run_locally(server_app(*run), create_client(lambda *_: None), nodes)

    heard, listener = [], Listener()
    listener.note = heard.append
    options, runtime = Options(superlink=str(tmp_path / "trial")), partial(OnGrid.open, drive)
    with pytest.raises(InputError, match=r"image\.window would do nothing"):
        launch.Launcher(Workspace(workspace), "auto", listener, runtime).start(options)
    release_backbone()
    assert "cannot look for copies between them" in heard[0]


def test_outside_calls_are_off_even_where_the_environment_turns_them_on(monkeypatch):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "0")
    # Flower's programs are started through this module. Importing sends nothing.
    code = (
        "import fedsim.hosting.processes; from flwr.supercore import telemetry; "
        "from huggingface_hub import constants; "
        "print(telemetry.FLWR_TELEMETRY_ENABLED, constants.HF_HUB_DISABLE_TELEMETRY)"
    )
    assert start_python("-c", code).communicate()[0].split() == ["0", "True"]
