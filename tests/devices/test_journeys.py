"""Every method and task through run, resume, export and predict, on a GPU and on the CPU."""

import itertools
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import fedsim
from fedsim.heads import decoder
from fedsim.methods.registry import KEEPING
from fedsim.methods.resolving import acting
from fedsim.tasks import TASKS
from server.reporting.export import write_export
from server.store.journal import Journal
from server.store.workspace import Workspace
from tests.devices.forms import NOISY, PLAIN
from tests.devices.pretend import DeviceError, pretend
from tests.findings import write_finding_federation
from tests.helpers import repeat_the_noise, write_masked_site, write_site
from tests.server.runs.test_volumes import VOLUME, write_volumes

pytestmark = pytest.mark.slow

GPU = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
needs_a_gpu = pytest.mark.skipif(GPU is None, reason="needs a CUDA or MPS device")
SHORT = {
    "backbone.precision": "float32",
    "train.epochs": 1,
    "train.epochs_per_round": 1,
    "train.batch_size": 16,
    "train.repeats": 1,
    "meta.rounds_per_epoch": 1,
    "decoder.channels": 8,
}
ROUTED = PLAIN["routed-classification"]
# With two epochs, a run is resumed in the middle of a stage.
OTHERS = {
    "volumes": ROUTED | VOLUME,
    "every-part": ROUTED
    | {"synthesiser.enabled": True, "attention_bias.enabled": True, "zero_shot.model": "tiny"}
    | {"router.by": "group", "train.epochs": 2},
    "joint": PLAIN["dcrm-vit-segmentation"] | {"schedule": "joint", "train.epochs": 2},
}
FORMS = PLAIN | NOISY | OTHERS
OWN_PRECISION, IN_BFLOAT16 = {"backbone.precision": "auto"}, ("routed-classification", "joint")
# With noise, a site does under `fedprox` all that it does under `finetune` and `fedavg`.
PRETENDED = [
    name
    for name, form in FORMS.items()
    if name not in IN_BFLOAT16 and not (name in NOISY and form["method"] in ("finetune", "fedavg"))
]


@pytest.fixture(scope="module")
def federations(tmp_path_factory):
    folder = tmp_path_factory.mktemp("federations")
    for name, n in (("plain", 10), ("private", 16)):
        classes, masks = folder / f"{name}-classification", folder / f"{name}-segmentation"
        write_site(classes / "north", {"red": n, "green": n}, "2015")
        write_site(classes / "east", {"green": n, "blue": n}, "2019", border=128)
        (classes / "federation.toml").write_text("[sites.north]\ngroup = 'old'\n[sites.east]\n")
        write_masked_site(masks / "north", {"red": 1}, "2015", cases=n)
        write_masked_site(masks / "east", {"red": 1, "green": 2}, "2019", border=90, cases=n)
        (masks / "federation.toml").write_text("[structures]\nred = 1\ngreen = 2\n")
        write_finding_federation(folder / f"{name}-multilabel", cases=2 * n)
    write_volumes(folder / "volumes" / "north", 2015)
    write_volumes(folder / "volumes" / "east", 2019)
    return folder


@pytest.fixture
def journey(federations, tiny, tmp_path, request):
    """Runs until a round is committed, resumes, exports, and gives a way to predict."""

    numbers = itertools.count()

    def travel(form, device):
        accepted = acting(form)
        settings = {key: value for key, value in (tiny | SHORT).items() if key in accepted} | form
        if "zero_shot.model" in form:
            settings["zero_shot.model"] = str(request.getfixturevalue("tiny_clip"))
        kind = "private" if "privacy.epsilon" in form else "plain"
        data = federations / ("volumes" if "volume.size" in form else f"{kind}-{form['task']}")
        folder = tmp_path / str(next(numbers))
        options = {"device": device, "workspace": folder / "workspace", "cache": folder / "cache"}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("fedsim.training.routing._STEPS", 5)  # The server's, on its CPU.
            repeat_the_noise(patch)
            stop_after_the_first_round(patch)
            with pytest.raises(KeyboardInterrupt):
                fedsim.simulate(data, settings=settings, **options)
            report = fedsim.simulate(resume=True, **options)
        made = {"report": report, "data": data, "model": folder / "model", **options}
        if form["method"] in ("local", *KEEPING):  # They have no export.
            return SimpleNamespace(predict=lambda _: scores(report), **made)
        write_export(Workspace(options["workspace"]), None, folder / "model")
        files = sorted(data.glob("east/**/*[123].*"))[:3]

        def predict(on):
            return answers(fedsim.load_model(folder / "model", device=on), files, form, folder)

        return SimpleNamespace(predict=predict, **made)

    return travel


def stop_after_the_first_round(patch):
    commit, count = Journal.commit, itertools.count(1)

    def interrupted(*arguments, **options):
        commit(*arguments, **options)
        if next(count) == 2:
            raise KeyboardInterrupt

    patch.setattr(Journal, "commit", interrupted)


def answers(model, files, form, folder):
    """Each image's probabilities, or the share of its mask that each value covers."""
    masks = folder / "masks" if form["task"] == "segmentation" else None
    attention = folder / "attention" if form.get("attention_bias.enabled") else None
    rows = model.predict(files, masks=masks, attention=attention)
    assert [row["error"] for row in rows] == [None] * 3
    if not masks:
        return np.array([[row["probabilities"][name] for name in model.classes] for row in rows])
    drawn = np.array([Image.open(row["mask"]) for row in rows])
    shutil.rmtree(masks)
    return np.array([(drawn == value).mean((1, 2)) for value in range(3)])


def scores(report):
    return report["summary"][f"final_{TASKS[report['task']].main}"]


def losses(report):
    return [each.get("loss") for stage in report["stages"] for each in stage["rounds"]]


def use_further(command, trained, form):
    """The other commands that take a device."""
    model, site, cache = trained.model, trained.data / "north", ["--cache", trained.cache]
    finish = ["finish", model, "--data", site, "--to", "finished", *cache]
    lines = {
        "every-part": [
            ["evaluate", model, site, *cache],
            ["zero-shot", model, site / "images" / "000.png", "--prompt", "red", "--prompt", "ash"],
            ["audit", "--data", trained.data, "--workspace", trained.workspace],
        ],
        "routed-classification-private": [finish],
        "routed-segmentation-private": [finish],
    }
    for line in lines.get(form, []):
        result = command(*line, "--device", trained.device)
        assert result.code == 0, result.err


@needs_a_gpu
@pytest.mark.parametrize("form", FORMS)
def test_a_gpu_gives_what_the_cpu_does(journey, command, form):
    gpu, cpu = (journey(FORMS[form], device) for device in (GPU, "cpu"))
    assert losses(gpu.report) == pytest.approx(losses(cpu.report), abs=0.05)
    # One model differs only by rounding. Two have also drifted apart as they trained.
    assert gpu.predict("cpu") == pytest.approx(gpu.predict(GPU), abs=0.02)
    assert cpu.predict("cpu") == pytest.approx(cpu.predict(GPU), abs=0.02)
    assert gpu.predict(GPU) == pytest.approx(cpu.predict("cpu"), abs=0.1)
    use_further(command, gpu, form)


@needs_a_gpu
@pytest.mark.parametrize("form", IN_BFLOAT16)
def test_a_gpu_learns_as_much_at_its_own_precision(journey, form):
    gpu, cpu = journey(FORMS[form] | OWN_PRECISION, GPU), journey(FORMS[form], "cpu")
    assert losses(gpu.report) == pytest.approx(losses(cpu.report), abs=0.05, rel=0.05)
    assert gpu.predict("cpu") == pytest.approx(gpu.predict(GPU), abs=0.05)


@pytest.mark.parametrize("form", PRETENDED)
def test_every_tensor_is_where_it_belongs(journey, command, form):
    """MPS refuses all that CUDA does, and float64 too."""
    with pretend("mps") as gpu:
        trained = journey(FORMS[form], "mps")
        assert gpu.calls
        there = trained.predict("mps")
        use_further(command, trained, form)
    assert trained.predict("cpu") == pytest.approx(there, abs=1e-3)


@pytest.mark.parametrize("form", IN_BFLOAT16)
def test_so_it_is_on_the_paths_that_only_cuda_takes(journey, form):
    """Those are bfloat16, pinned memory and float64."""
    with pretend("cuda") as gpu:
        trained = journey(FORMS[form] | OWN_PRECISION, "cuda")
        assert gpu.calls
        there = trained.predict("cuda")
    assert trained.predict("cpu") == pytest.approx(there, abs=0.05)


def test_a_tensor_that_is_left_on_the_cpu_is_caught(journey, monkeypatch):
    monkeypatch.setattr(decoder, "upload", lambda tensor, _: tensor)
    with pretend("cuda"), pytest.raises(DeviceError, match="on cuda:0 and on the CPU"):
        journey(PLAIN["routed-segmentation"] | {"train.dropout": 0.1}, "cuda")
