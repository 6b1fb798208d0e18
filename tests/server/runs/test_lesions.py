"""Lesions and volumes, from the files to each place where they are shown."""

import csv
import json

import nibabel
import numpy as np
import pytest

from dashboard.blocks import Table
from dashboard.views import hospital, sent
from fedsim.tasks.segmentation.tallies import MaskTallies
from fedsim.tasks.tallies import Tallied
from tests.dashboard.views.test_misses import words
from tests.helpers import write_masked_site, write_table
from tests.server.runs.test_segmentation import ONCE

NOISY = {"task": "segmentation", "privacy.epsilon": 8, "split.test": 0.5}


def write_tilted_volumes(site):
    """Two lesions of 150 voxels each. A voxel is 2 x 2 x 2.5 mm, from a tilted gantry."""
    rng, rows, affine = np.random.default_rng(0), [], np.diag([2, 2, 2.5, 1])
    affine[1, 2] = 1.2
    site.mkdir(parents=True)
    for index in range(12):
        mask, y = np.zeros((16, 16, 8), np.uint8), rng.integers(0, 9)
        mask[:5, y : y + 5, :6] = mask[10:15, y : y + 5, :6] = 1
        for name, voxels in (("", rng.normal(100, 5, mask.shape) + 200.0 * mask), ("_mask", mask)):
            nibabel.Nifti1Image(voxels, affine).to_filename(site / f"{index}{name}.nii")
        split = "test" if index < 3 else "train"
        rows.append({"file": f"{index}.nii", "mask": f"{index}_mask.nii", "split": split})
    write_table(site / "labels.csv", [row | {"acquired": 2020} for row in rows])


@pytest.mark.slow
def test_every_reader_gets_the_same_lesions_and_millilitres(simulate, command, tmp_path):
    write_tilted_volumes(site := tmp_path / "data" / "only")
    volume = {"volume.size": [16, 16, 8], "volume.patch": [4, 4, 4], "save_case_scores": True}
    report = simulate(site.parent, ONCE | volume)
    row = report["stages"][-1]["pooled"]["structures"]["foreground"]
    assert row["lesions_found"] + row["lesions_missed"] == 6
    assert (row["volume_cases"], row["true_ml"]) == (3, pytest.approx(3.0))
    (file,) = tmp_path.rglob("stage-1.csv")
    cases = list(csv.DictReader(file.read_text("utf-8").splitlines()))
    errors = [abs(float(case["drawn_ml"]) - 3) for case in cases]
    assert row["volume_error_ml"] == pytest.approx(np.mean(errors), abs=1e-5)
    assert row["false_lesions"] == sum(int(case["false_lesions"]) for case in cases)

    blocks = list(hospital.results(report, "only", None))
    assert f"misses {row['lesions_missed']} of 6 lesions" in words(blocks)
    assert "for fewer patients than" in words(sent.account(report))
    assert command("export", "--to", tmp_path / "model").code == 0
    texts = [
        words(blocks),
        command("report").out,
        (tmp_path / "model" / "MODEL_CARD.md").read_text("utf-8").replace("|", " "),
        command("evaluate", tmp_path / "model", site).out,
    ]
    volumes = f"foreground 3 3 3.000 {row['drawn_ml']:.3f} {row['volume_error_ml']:.3f}"
    for text in (" ".join(text.split()) for text in texts):
        assert volumes in text
        assert f"foreground {row['lesions_found']} {row['lesions_missed']} " in text


@pytest.fixture
def pictures(tmp_path):
    write_masked_site(tmp_path / "data" / "north", {"red": 255}, cases=60)
    return tmp_path / "data"


@pytest.mark.slow
def test_a_private_run_shows_lesions_by_patient_and_says_what_left(simulate, pictures, command):
    report = simulate(pictures, NOISY)
    blocks = list(hospital.results(report, "north", None))
    (table,) = (b for b in blocks if isinstance(b, Table) and b.name == "lesions")
    assert "False" not in table.header
    assert table.rows[0][1].estimated
    assert "false one." not in words(blocks)
    assert "No volume is sent" in words(sent.account(report))
    assert "Lesions, by patient" in command("report").out


@pytest.mark.slow
def test_an_answer_that_was_paid_for_without_lesions_is_repeated(simulate, pictures, command):
    forms, counts = MaskTallies.for_sites, MaskTallies.counts
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MaskTallies, "for_sites", lambda own: {"outcomes": forms(own)["outcomes"]})
        lacking = {"lesions": Tallied(np.zeros((1, 3)), 0.0)}
        patch.setattr(MaskTallies, "counts", lambda own, t, site: counts(own, t | lacking, site))
        before = simulate(pictures, NOISY)["stages"][-1]["pooled"]
    report = json.loads(command("score", "--set", "save_case_scores=true", "--json").out)
    assert report["stages"][-1]["pooled"] == before
    assert before["structures"]["foreground"]["lesions_found"] is None
    assert "lesion" not in words([*hospital.results(report, "north", None), *sent.account(report)])
