import json
import shutil

import nibabel
import numpy as np
import pytest
from PIL import Image

from fedsim.errors import InputError
from fedsim.settings.sections import Settings
from sites.catalogue.spec import SiteSpec
from sites.check.federation import check_federation
from sites.gate import admit_site
from tests.helpers import start_python, write_masked_federation, write_site, write_table
from tests.sites.catalogue.test_pacs import write_series


def write(folder, counts=None, acquired="2020"):
    """A site whose patient ids are its own."""
    rows = write_site(folder, counts or {"red": 6, "green": 6}, acquired)
    rows = [row | {"patient_id": folder.name + row["patient_id"]} for row in rows]
    write_table(folder / "labels.csv", rows)
    return rows


def write_volumes(folder, label="cyst"):
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(6):
        volume = np.random.default_rng(index).random((4, 4, 4), dtype=np.float32)
        nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), folder / f"{index}.nii")
    return [{"file": f"{index}.nii", "label": label} for index in range(6)]


def check(folder):
    return check_federation(folder).as_json()


@pytest.fixture
def printed(command):
    return lambda folder, as_json=False: command("check", folder, *["--json"] * as_json)


def said(report, site):
    return "\n".join(report["sites"][site]["problems"])


def test_a_clean_federation(tmp_path, printed):
    write(tmp_path / "data" / "[north]")
    write(tmp_path / "data" / "south", {"red": 8}, "2021-05")
    result = printed(tmp_path / "data", as_json=True)
    site = json.loads(result.out)["sites"]["south"]
    expected = {"cases": 8, "patients": 8, "classes": {"red": 8}, "problems": []}
    assert result.code == 0
    assert site == site | expected | {"formats": {"PNG": 8}, "date": "2021-05-01"}
    assert "[north]" in printed(tmp_path / "data").out


def test_every_problem_is_shown_at_once(tmp_path, printed):
    north, south = tmp_path / "data" / "north", tmp_path / "data" / "south"
    rows = write(north, {"naevus": 8, "cyst": 8})
    others = write(south, {"nevus": 6, "cyst": 6}, acquired="")
    (north / rows[0]["file"]).unlink()
    (north / rows[1]["file"]).write_text("not a picture")
    Image.open(north / rows[2]["file"]).save(north / rows[8]["file"], compress_level=0)
    Image.open(north / rows[9]["file"]).save(south / others[7]["file"], compress_level=0)
    rows = [row | {"split": ""} for row in rows]
    rows[3] |= {"patient_id": "twice", "split": "train"}
    rows[4] |= {"patient_id": "twice", "split": "test"}
    rows[5] |= {"patient_id": others[0]["patient_id"]}
    rows[6] |= {"patient_id": ""}
    rows[7] |= {"split": "dev"}
    write_table(north / "labels.csv", rows)
    result = printed(tmp_path / "data", as_json=True)
    report, text = json.loads(result.out), printed(tmp_path / "data").out
    assert result.code == 2
    for words in (
        *("000.png does not exist", "001.png", "conflicting labels (cyst, naevus)"),
        *("north/images/009.png, south/images/007.png", "'twice' is in test and train"),
        *("at two sites", "1 of 15 cases", "'dev' is no split", "'naevus' and 'nevus'"),
    ):
        assert words in said(report, "north")
        assert words in text
    assert "has no date" in said(report, "south")
    assert (report["sites"]["north"]["errors"], report["sites"]["south"]["errors"]) == (4, 0)


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        ("basal cell", "basal_cell", True),
        ("mel", "melanoma", True),
        ("bcc", "basal cell carcinoma", True),
        ("malignant", "malignent", True),
        ("normal", "abnormal", False),
        ("birads 4a", "birads 4b", False),
        ("her2+", "her2-", False),
        ("-1", "1", False),
    ],
)
def test_near_identical_class_names(tmp_path, one, other, alike):
    write(tmp_path / "north", {one: 5})
    write(tmp_path / "south", {other: 5})
    assert ("nearly identical" in said(check(tmp_path), "north")) == alike


@pytest.mark.parametrize(("other", "can_run"), [("2019", True), ("2024-01-15", False)])
def test_an_ambiguous_date_stops_only_where_it_decides_the_order(tmp_path, other, can_run):
    write(tmp_path / "north", acquired="01/02/2024")
    write(tmp_path / "south", acquired=other)
    report = check(tmp_path)
    assert "'01/02/2024' is ambiguous" in said(report, "north")
    assert report["can_run"] == can_run


def test_small_sites_mixed_dimensions_and_bad_settings(tmp_path):
    write(tmp_path / "small", {"red": 2})
    write(tmp_path / "mixed")
    write_volumes(tmp_path / "mixed" / "cyst")
    (tmp_path / "mixed" / "labels.csv").unlink()
    write_volumes(tmp_path / "solid" / "cyst")
    (tmp_path / "federation.toml").write_text("[settings]\ntrain.epoch = 2")
    report = check(tmp_path)
    assert "Too few training patients" in said(report, "small")
    assert "mixes 2D images" in said(report, "mixed")
    assert "2D images (at small) and 3D volumes (at solid)" in said(report, "solid")
    assert "train.epochs" in report["problems"][0]


def test_a_change_of_scanner(tmp_path):
    for study in range(1, 7):
        folder = tmp_path / "north" / "xy"[study > 1]
        write_series(folder, study, slices=1, Manufacturer="AB"[study > 4])
    report = check(tmp_path)
    assert "A (4), B (2)" in said(report, "north")
    assert (report["can_run"], report["sites"]["north"]["date"]) == (True, "2020-03-01")


def test_masks_without_labels_are_checked_as_masks(tmp_path, printed):
    data = write_masked_federation(tmp_path / "data")
    report = check(data)
    assert (report["can_run"], report["needs"]) == (True, ["--task segmentation"])
    assert not check_federation(data, given={"task": "classification"}).as_json()["can_run"]
    assert not check_federation(data, given={"absence.deadline": 9}).as_json()["can_run"]
    (data / "north/1_mask.png").write_text("no mask")
    assert "1_mask.png" in printed(data).err


def test_a_bad_file_stops_a_run_unless_it_is_skipped(tmp_path, caplog):
    rows = write(tmp_path / "north")
    (tmp_path / "north" / rows[0]["file"]).write_text("not a picture")
    spec = SiteSpec(name="north", path=tmp_path / "north")
    with pytest.raises(InputError, match="skip_bad_files=true"):
        admit_site(spec, Settings())
    manifest = admit_site(spec, Settings(skip_bad_files=True)).manifest
    assert (len(manifest.cases), manifest.left_out) == (11, {"unreadable": 1})
    assert "000.png" in caplog.text
    (tmp_path / "federation.toml").write_text("settings.skip_bad_files = true")
    assert check(tmp_path)["can_run"]
    shutil.rmtree(tmp_path / "north" / "images")
    with pytest.raises(InputError, match="does not exist"):
        admit_site(spec, Settings(skip_bad_files=True))


def test_a_folder_that_is_no_federation_still_gets_its_json(tmp_path, printed):
    result = printed(tmp_path / "nowhere", as_json=True)
    assert (result.code, json.loads(result.out)["sites"]) == (2, {})
    assert "is not a folder" in result.err


def test_checking_does_not_load_torch(tmp_path):
    write(tmp_path / "north")
    code = (
        "import sys, pathlib; from fedsim.cli.commands.data import check; "
        "check(pathlib.Path(sys.argv[1])); sys.exit('torch' in sys.modules)"
    )
    process = start_python("-c", code, tmp_path)
    assert "A run can start" in process.communicate()[0]
    assert process.returncode == 0


def test_a_federation_of_one_class_cannot_run(tmp_path):
    write(tmp_path / "north", {"red": 12})
    found = check(tmp_path)
    assert not found["can_run"]
    assert "Every case has the label 'red'" in found["problems"][0]


def test_structures_that_cannot_be_matched_across_sites_cannot_run(tmp_path):
    (write_masked_federation(tmp_path) / "federation.toml").unlink()
    (problem,) = check_federation(tmp_path, given={"task": "segmentation"}).problems
    assert problem.stops
    assert "masks at north hold one structure" in problem.text


def test_the_verdict_names_the_flag_that_a_run_needs(tmp_path, printed):
    write(tmp_path / "north", acquired="")
    write(tmp_path / "south")
    assert "A run can start with --schedule listed." in printed(tmp_path).out


def test_a_mask_is_known_by_its_values_and_an_unlisted_image_is_noted(tmp_path):
    rows = write(tmp_path / "north")
    Image.fromarray(np.eye(16, dtype=np.uint8)).save(tmp_path / "north" / rows[0]["file"])
    write_table(tmp_path / "north" / "labels.csv", rows[:-1])
    site = check(tmp_path)["sites"]["north"]
    assert "as few values as a mask: images/000.png." in site["problems"][0]
    assert "Image files that belong to no case: images/011.png." in site["notes"]


def test_skipping_is_not_advised_where_it_would_leave_nothing(tmp_path, printed):
    rows = write(tmp_path / "north")
    (tmp_path / "north" / rows[0]["file"]).unlink()
    assert "skip_bad_files" in printed(tmp_path).out
    shutil.rmtree(tmp_path / "north" / "images")
    assert "skip_bad_files" not in printed(tmp_path).out
