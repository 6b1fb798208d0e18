"""The image of `compose.gpu.yaml` has CUDA and no C compiler, and fedsim needs none."""

import re
import shlex
import sys

import pytest
import torch
import yaml

from fedsim.backbone import choose_device, device
from tests.devices.pretend import pretend
from tests.helpers import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text(encoding="utf-8").replace("\\\n", "")


def built_on_first_use():
    """The operators whose kernel for CUDA comes from torch's Python, as Triton's do."""
    return [
        name
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
        if re.search(r"(?m)^CUDA: registered at \S*_native.registry", torch._C._dispatch_dump(name))
        if name.startswith("aten::")
    ]


@pytest.mark.skipif(
    sys.platform != "linux" or not torch.version.cuda, reason="needs a torch with CUDA and Triton"
)
def test_choosing_a_card_leaves_no_kernel_to_be_built():
    torch.backends.python_native.enable_dispatch_keys("CUDA")
    device._use_built_kernels.cache_clear()
    assert "aten::bmm" in built_on_first_use()
    with pretend("cuda"):
        assert choose_device("auto").type == "cuda"
    assert built_on_first_use() == []


def test_the_override_gives_every_hospital_a_card_and_their_image_cuda():
    plain, override = (
        yaml.safe_load((ROOT / name).read_text(encoding="utf-8"))["services"]
        for name in ("compose.yaml", "compose.gpu.yaml")
    )
    (builder,) = (name for name, service in plain.items() if "build" in service)
    ((argument, build),) = override.pop(builder)["build"]["args"].items()
    assert re.fullmatch(r"cu\d+", build)
    assert re.search(rf'(?s)\nARG {argument}=.*--torch-backend "\${argument}"', DOCKERFILE)
    assert override.keys() == {name for name in plain if name.startswith("hospital-")}
    assert {plain[name]["image"] for name in override} == {plain[builder]["image"]}


@pytest.mark.parametrize(
    ("asked", "found", "fails"),
    [("cu130", None, True), ("cu130", "13.0", False), ("cpu", None, False)],
)
def test_the_build_stops_if_its_torch_lacks_cuda(monkeypatch, asked, found, fails):
    (line,) = (line for line in DOCKERFILE.splitlines() if "torch.version.cuda" in line)
    *_, code, argument = shlex.split(line)
    monkeypatch.setattr(sys, "argv", ["-c", argument.replace("$TORCH", asked)])
    monkeypatch.setattr(torch.version, "cuda", found)
    with pytest.raises(SystemExit) as stop:
        exec(code, {})
    assert bool(stop.value.code) == fails
