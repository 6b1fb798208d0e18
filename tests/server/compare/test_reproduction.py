"""`fedsim reproduce`, on invented images in the layouts of the paper's data sets."""

import json
import re
import shlex

import nibabel
import numpy as np
import pytest
from PIL import Image

from fedsim.methods.registry import build_method
from fedsim.methods.resolving import changed, read_settings
from fedsim.protocol import BackboneShape
from server.compare.reproduction import DATA_SETS
from server.reporting.reports import build_report
from server.store.workspace import Workspace
from sites.importers.public import cyst_x, office_home, skin
from tests.helpers import SIDE, set_flags
from tests.sites.importers.layouts import write


def picture(path, shade):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng([*"/".join(path.parts[-3:]).encode()]).normal(
        0, 30, (SIDE, SIDE, 3)
    )
    Image.fromarray((shade + noise).clip(0, 255).astype(np.uint8)).save(path)


def write_office_home(folder):
    for domain in ("Real World", "Product", "Clipart", "Art"):
        for n in range(12):
            name = ("Alarm_Clock", "Bed")[n % 2]
            picture(folder / domain / name / f"{n:05d}.jpg", 110 + 3 * (n % 2))


def write_skin(folder):
    truth, metadata = ["image,MEL,NV,UNK"], ["image,lesion_id,sex"]
    for n in range(48):
        truth.append(f"ISIC_{n},{n % 2}.0,{1 - n % 2}.0,0.0")
        metadata.append(f"ISIC_{n},{('BCN', 'HAM', 'MSK4')[n % 3]}_{n},male")
        picture(folder / "ISIC_2019_Training_Input" / f"ISIC_{n}.jpg", 80 + 80 * (n % 2))
    write(folder / "ISIC_2019_Training_GroundTruth.csv", *truth)
    write(folder / "ISIC_2019_Training_Metadata.csv", *metadata)


def write_cyst_x(folder):
    names = [f"{centre}_{n}" for centre in ("EMC", "nyu") for n in range(16)]
    rows = (f"{name},{n % 2}" for n, name in enumerate(names))
    write(folder / "IPMN_labels_t1_total.csv", "  Patient ID,risk assessment", *rows)
    (folder / "t1_clean_ROI").mkdir()
    for n, name in enumerate(names):
        voxels = np.random.default_rng(n).uniform(0, 500, (16, 16, 8)).astype(np.float32)
        nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(
            folder / "t1_clean_ROI" / f"{name}.nii.gz"
        )


@pytest.fixture
def reproduce(command, tiny):
    def run(*arguments, code=0, settings=tiny | {"train.epochs": 2}):
        result = command(
            "reproduce", "dk-ddil", "--devices", "cpu", *set_flags(settings), *arguments
        )
        assert result.code == code, result.err
        return json.loads(result.out) if "--json" in arguments else result

    return run


@pytest.fixture
def imported(command, reproduce, tmp_path):
    """By the command that the refusal of a download gives."""

    def run(write_download):
        write_download(tmp_path / "my download")
        line = reproduce("--data", "my download", code=2).err.splitlines()[-1]
        words = [word.strip("'\"") for word in shlex.split(line, posix=False)]
        assert command(*words[1:]).code == 0
        return tmp_path / "my download-federation"

    return run


def test_the_sites_are_those_of_the_importers():
    for known, importer in zip(DATA_SETS.values(), (office_home, skin, cyst_x), strict=True):
        assert [*known.cases.items()] == [*importer._PAPER.items()]


def test_the_plan_has_the_papers_recipe_and_names_what_was_changed(
    imported, reproduce, tiny_weights, workspace
):
    data = imported(write_office_home)
    small = {"backbone.name": str(tiny_weights), "backbone.top_blocks": 2, "image.size": SIDE}
    asked = ("--data", data, "--dry-run", "--set", "train.epochs=20")
    plan = reproduce(*asked, "--json", settings=small)
    assert [job["settings"]["seed"] for job in plan["runs"]] == [0, 1, 2, 3, 4]
    own = plan["runs"][0]["settings"]
    assert [own["split"][key] for key in ("by", "test", "validation")] == ["image", 0.3, 0]
    assert [own["train"][key] for key in ("epochs", "batch_size", "learning_rate")] == [
        20,
        64,
        0.03,
    ]
    assert (own["method"], own["adapter"]["max_rank"]) == ("dk-ddil", 128)
    assert plan["paper"]["changed"] == small
    assert not any(text.startswith(("Seeds", "Order")) for text in plan["paper"]["differences"])

    file = data / "federation.toml"
    swapped = re.sub(r'"Art",(\s*)"Clipart"', r'"Clipart",\1"Art"', file.read_text())
    file.write_text(swapped + "\n[settings]\nadapter.max_rank = 64\n")
    text = " ".join(
        reproduce(*asked, "--seeds", "1", "--methods", "all", settings=small).out.split()
    )
    assert all(f" {name} 0 0 1 " in text for name in ("dk-ddil", "simplecil", "ranpac"))
    for words in ("adapter.max_rank=64", "Seeds: 1,", "has Clipart, Art,", "Art 12 (2,427)"):
        assert words in text
    assert not workspace.exists()


def test_dgrs_store_fits_beside_the_papers_backbone(imported, reproduce):
    asked = ("--data", imported(write_office_home), "--methods", "dgr", "--seeds", "1")
    plan = reproduce(*asked, "--dry-run", "--json")
    settings = changed(read_settings(plan["runs"][1]["settings"]), {"backbone.top_blocks": 12})
    vit_b = BackboneShape(width=768, depth=12, top_blocks=12, grid=(14, 14), tokens=197)
    assert build_method(settings, vit_b).settings.dgr.stored == 500
    assert any("dgr keeps 500" in text for text in plan["paper"]["differences"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write_download", "order", "figures"),
    [
        (write_office_home, ["Art", "Clipart", "Product", "Real-World"], r"84\.[34] +86\.3"),
        (write_skin, ["MSK", "HAM10000", "BCN"], r"77\.0 +71\.5"),
        (write_cyst_x, ["NYU", "EMC"], r"53\.3 +51\.1"),
    ],
)
def test_our_figures_stand_beside_the_published_ones(
    imported, reproduce, workspace, tmp_path, write_download, order, figures
):
    asked = ["--data", imported(write_download), "--seeds", "1", "--methods", "finetune,ranpac"]
    if write_download is write_cyst_x:
        asked += ["--set", "volume.size=[16,16,8]", "--set", "volume.patch=[8,8,4]"]
    result = reproduce(*asked, "--json", "--to", "out")
    assert [bool(row["published"]) for row in result["rows"]] == [True, False, True]
    report = build_report(Workspace(workspace), result["rows"][0]["runs"][0])
    assert report["order"] == order
    pooled = [100 * stage["pooled"]["accuracy"] for stage in report["stages"]]
    text = (tmp_path / "out" / "comparison.txt").read_text(encoding="utf-8")
    assert re.search(rf"\ndk-ddil .* {np.mean(pooled):.1f} +{pooled[-1]:.1f} +{figures}\n", text)
    for words in ("No match", "Augmentation: none", "train.epochs=2", "figure for 'finetune' here"):
        assert words in text


def test_other_input_is_refused(command, reproduce, pair, imported):
    assert "no whole download" in reproduce("--data", pair, code=2).err
    (pair / "federation.toml").write_text('name = "Cyst-X T2"')
    assert "none of the paper's" in reproduce("--data", pair, code=2).err
    assert "is not a folder" in reproduce("--data", "absent", code=2).err
    assert "Did you mean 'dk-ddil'" in command("reproduce", "dkddil", "--data", pair).err
    folds = reproduce("--data", imported(write_skin), "--set", "split.folds=2", code=2)
    assert "fedsim compare --folds" in folds.err
