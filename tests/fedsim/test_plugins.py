"""Methods and backbones from other packages, which the tests lay out as pip would."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest
import torch

import fedsim
from fedsim import plugins
from fedsim.backbone import load_backbone
from fedsim.errors import InputError
from fedsim.methods.registry import method_fingerprint, method_name, method_type
from fedsim.methods.routed.classes import Routed
from fedsim.settings.sections import BackboneSettings, VolumeSettings
from server.deploy.setup.deployment import Deployment
from sites.client.site import release_backbone
from tests.docs.pages import blocks
from tests.helpers import EXACT, SIDE, loosen, set_flags
from tests.sites.client.asking import ask, configure, describe, said

NETS = """
import timm, torch
from fedsim.backbone import load_backbone
from fedsim.settings.sections import VolumeSettings

def vit(settings, image_size):
    sizes = dict(img_size=image_size, patch_size=4, embed_dim=24, depth=3, num_heads=2)
    network = timm.create_model("vit_tiny_patch16_224", **sizes)
    if image_size == 16:
        timm.models.load_checkpoint(network, {weights!r} + "/model.safetensors")
    return network

def fixed(settings, image_size):
    return vit(settings, 2 * image_size)

def cnn(settings, image_size):
    torch.manual_seed(0)
    return timm.create_model("resnet10t")

def whole(settings, image_size):
    own = settings.model_copy(update=dict(name={weights!r}))
    return load_backbone(own, image_size, VolumeSettings())

def other(settings, image_size):
    return torch.nn.Identity()
"""
ENTRY_POINTS = """
[fedsim.methods]
ridge = lab.ridge:Ridge
routed = lab.ridge:Ridge
function = lab.nets:vit
absent = lab.absent:Gone

[fedsim.backbones]
vit = lab.nets:vit
fixed = lab.nets:fixed
cnn = lab.nets:cnn
whole = lab.nets:whole
other = lab.nets:other
"""
BOTH = {"method": "plugin:ridge", "backbone.name": "plugin:vit", "image.size": SIDE}


def restart():
    """As far as plug-ins go, a new process."""
    release_backbone()
    plugins._loaded.clear()
    importlib.invalidate_caches()
    for name in [name for name in sys.modules if name.partition(".")[0] == "lab"]:
        del sys.modules[name]


def edit(package):
    (package / "lab/parts.py").write_text("rate = 22\n")


@pytest.fixture
def package(tmp_path, monkeypatch, tiny_weights):
    files = {
        "lab/__init__.py": "",
        "lab/parts.py": "rate = 1\n",
        "lab/ridge.py": blocks("docs/own-method.md")[0].text,
        "lab/nets.py": NETS.format(weights=str(tiny_weights)),
        "lab-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: lab\nVersion: 1.0\n",
        "lab-1.0.dist-info/entry_points.txt": ENTRY_POINTS,
    }
    files["lab-1.0.dist-info/RECORD"] = "".join(f"{name},,\n" for name in files)
    for name, text in files.items():
        (file := tmp_path / "site-packages" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    yield tmp_path / "site-packages"
    restart()


def loaded(name, size=SIDE):
    return load_backbone(BackboneSettings(name=name), size, VolumeSettings())


def test_a_run_and_its_export_use_both_and_notice_other_code(package, federation):
    report = fedsim.simulate(federation, settings=BOTH | {"penalty": 1.0})
    image = federation / "north/images/000.png"
    fedsim.export("model")
    restart()
    assert fedsim.predict("model", image)[0]["label"] == "red"
    assert r"plugin\:ridge" in Path("model/MODEL_CARD.md").read_text(encoding="utf-8")
    with pytest.raises(InputError, match=r"ridge\.py never reads it"):
        fedsim.simulate(federation, settings=BOTH | {"train.epochs": 2})

    edit(package)  # This process goes on with the code that it has loaded, and says so.
    assert method_fingerprint("plugin:ridge") == report["software"]["method"]
    restart()
    with pytest.raises(InputError, match="is not the code that trained"):
        fedsim.load_model("model")
    assert "lab" not in sys.modules
    with pytest.raises(InputError, match="backbone weights"):
        fedsim.repeat()
    shutil.rmtree(package / "lab-1.0.dist-info")
    restart()
    with pytest.raises(InputError, match="No installed package offers the method 'plugin:ridge'"):
        fedsim.load_model("model")


def test_a_plugin_cannot_stand_in_for_a_built_in_name(package):
    assert issubclass(method_type("routed"), Routed)
    assert "lab" not in sys.modules
    assert method_name("plugin:routed") == "plugin:routed"


def test_the_fingerprint_is_the_same_however_it_is_installed(package, monkeypatch):
    wheel = method_fingerprint("plugin:ridge")
    editable = Path(shutil.move(package, "checkout")).resolve()
    (editable / "lab-1.0.dist-info/RECORD").write_text("__editable___lab_finder.py,,\n")
    (editable / "__editable___lab_finder.py").write_text("MAPPING = {}")
    (editable / "lab/parts.py").write_bytes(b"rate = 1\r\n")
    monkeypatch.syspath_prepend(editable)
    assert method_fingerprint("plugin:ridge") == wheel
    edit(editable)
    assert method_fingerprint("plugin:ridge") != wheel


@pytest.mark.parametrize(
    ("find", "name", "message"),
    [
        (method_type, "ridge", "Did you mean 'plugin:ridge'"),
        (method_type, "plugin:rigde", "Did you mean 'plugin:ridge'"),
        (method_type, "plugin:os:system", "No installed package"),
        (method_type, "plugin:function", "is no method"),
        (method_type, "plugin:absent", "does not load: ModuleNotFoundError"),
        (loaded, "vit", "Did you mean 'plugin:vit'"),
        (loaded, "plugin:ridge", "No installed package offers the backbone"),
        (loaded, "plugin:other", "it gives a torch.nn"),
        (loaded, "plugin:fixed", "must pass img_size"),
    ],
)
def test_a_mistake_is_named(package, find, name, message):
    with pytest.raises(InputError, match=message):
        find(name)


def test_a_name_that_two_packages_offer_is_refused(package):
    twin = shutil.copytree(package / "lab-1.0.dist-info", package / "twin-1.0.dist-info")
    (twin / "METADATA").write_text("Metadata-Version: 2.1\nName: twin\nVersion: 1.0\n")
    (twin / "entry_points.txt").write_text("[fedsim.methods]\nvit = lab.ridge:Ridge\n")
    with pytest.raises(InputError, match="lab, twin all offer"):
        method_type("plugin:vit")


def test_a_backbones_features_are_its_networks(package, tiny_weights):
    images = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    small = images[..., :SIDE, :SIDE]
    expected = loaded(str(tiny_weights)).encode(small).final
    for name in ("plugin:vit", "plugin:whole"):
        torch.testing.assert_close(loaded(name).encode(small).final, expected)
    cnn, own = loaded("plugin:cnn", 64), plugins.load("backbone", "plugin:cnn")(None, 64).eval()
    pooled = own.forward_head(own.forward_features((images - cnn.mean) / cnn.std), pre_logits=True)
    torch.testing.assert_close(cnn.encode(images).final[:, :512], pooled)


@pytest.mark.parametrize("name", ["plugin:vit", "plugin:whole"])
def test_a_backbones_fingerprint_covers_its_weights(package, name, monkeypatch):
    before, make = loaded(name).fingerprint, plugins.load("backbone", name)
    assert loaded(name).fingerprint == before

    def retrained(*arguments):
        network = make(*arguments)
        next(network.parameters()).data += 1
        return network

    monkeypatch.setattr(plugins, "load", lambda *_: retrained)
    assert loaded(name).fingerprint != before


def test_a_site_imports_a_plugin_only_once_it_has_listed_it(package, command, federation):
    flags = ["--data", federation, "--address", "localhost:1", *set_flags(BOTH | EXACT)]
    assert command("deploy", "init", "own", *flags).code == 0
    kit, planned = Path("own/kits/north").resolve(), Deployment(Path("own")).read().settings
    configure(kit, loosen)
    (kit / "plugin").mkdir()  # It is no source.
    request = describe(planned | {"privacy.epsilon": None})
    restart()
    for name in ("plugin:vit", "plugin:ridge"):
        assert said(ask(kit, request))["code"] == "not_allowed"
        assert "lab" not in sys.modules
        configure(kit, lambda table, name=name: table["models"].update({name: name}))
    before = said(ask(kit, request))["software"]
    edit(package)
    restart()
    after = said(ask(kit, request))["software"]
    assert {key for key in before if before[key] != after[key]} >= {"method", "weights"}
