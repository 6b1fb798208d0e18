"""check, the dry run, run and join let in the same data, and refuse it for the same reason."""

import json
import shutil

import nibabel
import numpy as np
import pytest

from fedsim.admission import MOST_CLASSES
from server.store.workspace import Workspace
from tests.helpers import for_method, set_flags, write_masked_federation, write_site, write_table
from tests.sites.catalogue.test_pacs import write_series

USUAL = {"benign": 8, "malignant": 8}
MALIGNANT = {"positive": "malignant"}

# The last site's classes, its entry in federation.toml, the settings, and the reason or None.
CASES = [
    (USUAL, "", {}, None),
    (USUAL | {"cyst": 6}, "", MALIGNANT | {"negative": "cyst"}, None),
    (USUAL, "min_class_size = 50", {}, "ask west to lower the site's own"),
    ({"benign": 2}, "", {}, "Too few training patients at 'west'"),
    (USUAL, "", {"subgroups": "sex"}, "no site's table has values"),
    (USUAL, "", {"positive": "malignent"}, "Did you mean 'malignant'"),
    ({"0": 8, "1": 8}, "", {}, "west has the codes 0, 1"),
    ({"b": 8, "m": 8}, "", {}, "west has the codes b, m"),
    ({"0": 8, "1": 8}, 'aliases = { 0 = "benign" }', {}, "west has the codes 1"),
    ({"0": 8, "1": 8}, 'aliases = { 0 = "benign", 1 = "malignant" }', MALIGNANT, None),
    ({"benign": 8, "cancer": 8}, "", MALIGNANT, "whether 'cancer' at west is malignant"),
    ({"benign": 8, "cancer": 8}, "", {"positive": '["malignant", "cancer"]'}, None),
    (USUAL | {"malignent": 5}, "", MALIGNANT, "whether 'malignent' at west is malignant"),
    (USUAL | {"carcinoma": 5}, "", MALIGNANT, "whether 'carcinoma' at west is malignant"),
    (USUAL | {"no cancer": 5, "normal": 5}, "", MALIGNANT, None),
    ({"class0": 8, "class1": 8}, 'group = "g"', {}, "west has the codes class0"),
    (USUAL | {"TBC": 5}, "", {}, "may be tuberculosis"),
    (USUAL | {"TBC": 5}, 'aliases = { tbc = "n/a" }', {}, None),
    ({"bening": 8}, 'aliases = { benimg = "benign" }', {}, "matches no label"),
    (USUAL, "", {"backbone.name": "vit_smal"}, "neither a folder nor a timm model"),
    (USUAL, "", {"volume.embedding": "random"}, "these are 2D images"),
    (USUAL, "", {"image.modality": "MRI"}, "DICOM's code"),
    (USUAL, "", {"image.use_file_window": "true"}, "no image is 2D DICOM"),
    (USUAL, "", {"rotation": 2}, "back to their order"),
    (USUAL, "", {"image.window": "[40, 400]"}, "no image is in Hounsfield units"),
]


@pytest.fixture
def quick(tiny):
    return for_method(tiny, "simplecil", "classification")


@pytest.fixture
def doors(command, quick):
    def through(settings):
        flags = set_flags(quick | {"schedule": "listed"} | settings)
        method = ("--set", "method=simplecil")
        return [
            command("check", "data", *flags, *method),
            command("compare", "--data", "data", *flags, "--methods", "simplecil", "--dry-run"),
            command("run", "--data", "data", *flags, *method),
        ]

    return through


def write(folder, last, entry=""):
    write_site(folder / "north", USUAL)
    write_site(folder / "west", last, border=200)
    (folder / "federation.toml").write_text(f"[sites.north]\n[sites.west]\n{entry}")


@pytest.mark.slow
@pytest.mark.parametrize(("last", "entry", "settings", "reason"), CASES)
def test_every_door_gives_the_same_answer(doors, tmp_path, last, entry, settings, reason):
    write(tmp_path / "data", last, entry)
    for result in doors(settings):
        assert result.code == (2 if reason else 0), result.err
        assert not reason or reason in result.err


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_they_agree_on_generated_federations(doors, tmp_path, seed):
    rng, names = np.random.default_rng(seed), ["benign", "malignant", "cyst", "1"]
    for site in ("north", "west")[: rng.integers(1, 3)]:
        chosen = rng.choice(names, rng.integers(1, 4), replace=False, p=[0.45, 0.4, 0.1, 0.05])
        rows = write_site(tmp_path / "data" / site, {str(n): rng.integers(2, 12) for n in chosen})
        if rng.random() < 0.15:
            (tmp_path / "data" / site / rows[0]["file"]).write_text("no picture")
    choices = [MALIGNANT, {"skip_bad_files": "true"}, {"min_class_size": 6}, {"split.test": 0.6}]
    settings = {k: v for choice in choices if rng.random() < 0.35 for k, v in choice.items()}
    codes = [result.code for result in doors(settings)]
    assert codes in ([0, 0, 0], [2, 2, 2])


def test_too_many_classes_are_refused_before_any_image_is_read(doors, tmp_path):
    rows = [{"file": f"{n}.png", "label": f"class {n}"} for n in range(MOST_CLASSES + 1)]
    write_table(tmp_path / "data/north/labels.csv", rows)
    for result in doors({}):
        assert (result.code, "learns 400 at most" in result.err) == (2, True)
        assert "exist" not in result.err


def test_unnamed_mask_values_must_be_those_of_the_other_sites(command, tmp_path):
    file = write_masked_federation(tmp_path / "data") / "federation.toml"
    file.write_text(file.read_text() + "[sites.east.structures]\nbackground = 0\n")
    checked = json.loads(command("check", "data", "--json").out)
    assert (checked["can_run"], [*checked["sites"]["east"]["classes"]]) == (True, ["green", "red"])
    file.write_text("[sites.north.structures]\nred = 255\n")
    assert "east hold the values 1, 2" in command("check", "data").err


def test_a_simulation_has_no_absence(command, tmp_path):
    write(tmp_path / "data", USUAL)
    for words in (["check"], ["run", "--data"]):
        assert "no site stays away" in command(*words, "data", "--set", "absence.deadline=9").err


def test_a_date_that_leaves_the_order_open_is_refused(doors, tmp_path):
    write_site(tmp_path / "data/north", USUAL, "01/02/2024")
    write_site(tmp_path / "data/west", USUAL, "2024-01-15")
    for result in doors({"schedule": "chronological"}):
        assert (result.code, "date_order" in result.err) == (2, True)


def test_lung_ct_is_not_blacked_out_by_the_default_window(doors, tmp_path):
    lung = {"WindowCenter": -600, "WindowWidth": 1500, "RescaleIntercept": -700, "RescaleSlope": 1}
    for study in range(1, 10):
        folder = tmp_path / "data/north" / ("benign", "malignant")[study > 5] / str(study)
        write_series(folder, study, slices=1, **lung)
    for result in doors({}):
        assert (result.code, "image.window=[-600, 1500]" in result.err) == (2, True)
    assert [result.code for result in doors({"image.window": "[-600, 1500]"})] == [0, 0, 0]


@pytest.mark.slow
def test_a_site_that_joined_with_another_window_can_be_scored_again(simulate, command, tmp_path):
    def scans(site, first, centre):
        tags = {"WindowCenter": centre, "WindowWidth": 400, "RescaleIntercept": -200}
        for study in range(first, first + 10):
            folder = tmp_path / "data" / site / ("benign", "malignant")[study % 2] / str(study)
            write_series(folder, study, slices=1, RescaleSlope=1, **tags)

    scans("north", 1, 40)
    simulate(tmp_path / "data", method="simplecil", schedule="listed")
    scans("west", 11, -600)
    for words in (["join", "west"], ["score", "--set", "positive=malignant"]):
        result = command(*words)
        assert result.code == 0, result.err


@pytest.mark.slow
def test_ct_in_two_formats_is_refused_until_it_is_named(doors, command, quick, tmp_path, workspace):
    for study in range(1, 10):
        label = ("benign", "malignant")[study > 5]
        write_series(tmp_path / "data/north" / label / str(study), study, slices=4)
        voxels = np.random.default_rng(study).integers(-200, 300, (4, 4, 4), dtype=np.int16)
        (tmp_path / "west" / label).mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), tmp_path / f"west/{label}/{study}.nii")
    volumes = {"volume.size": "[8, 8, 4]", "volume.patch": "[4, 4, 4]"}
    assert doors(volumes)[-1].code == 0
    assert "image.modality=CT" in command("join", "west").err
    assert "could change how" in command("join", "west", "--set", "image.modality=MR").err
    assert command("join", "west", "--set", "image.modality=CT").code == 0
    shutil.move("west", "data")
    for result in doors(volumes):
        assert (result.code, "image.modality=CT" in result.err) == (2, True)
    assert [result.code for result in doors(volumes | {"image.modality": "CT"})] == [0, 0, 0]


@pytest.mark.parametrize(
    ("classes", "reason", "remedy"),
    [
        (USUAL | {"carcinoma": 30}, "whether 'carcinoma'", 'positive=["malignant", "carcinoma"]'),
        ({"0": 8, "1": 8}, "west has the codes", None),
    ],
)
def test_a_newcomers_cancers_never_count_as_healthy(
    simulate, command, tmp_path, workspace, classes, reason, remedy
):
    write_site(tmp_path / "data/north", USUAL)
    write_site(tmp_path / "west", classes, border=200)
    simulate("data", MALIGNANT, method="simplecil")
    refused = command("join", "west")
    assert (refused.code, reason in refused.err) == (2, True)
    assert "leave out 'seed'" in command("join", "west", "--set", "seed=1").err
    assert len(Workspace(workspace).run_ids()) == 1
    if remedy:
        assert remedy in refused.err
        report = json.loads(command("join", "west", "--set", remedy, "--json").out)
        rows = json.loads(command("split", ".", "--run", report["run"], "--json").out)
        cancers = sum(row["split"] == "test" and row["label"] != "benign" for row in rows)
        assert report["details"]["sites"]["west"]["screening"]["positive"] == cancers
