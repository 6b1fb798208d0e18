"""Whole runs with masks."""

import nibabel
import numpy as np
import pytest
from PIL import Image

from tests.helpers import (
    outcome,
    set_flags,
    write_masked_federation,
    write_masked_site,
    write_table,
)
from tests.server.runs.test_resume import stop_at_commit

MASKS = {
    "task": "segmentation",
    "decoder.channels": 8,
    "train.learning_rate": 0.01,
    "train.batch_size": 2,
}
ONCE = MASKS | {"train.repeats": 1}


@pytest.fixture
def masked(tmp_path):
    return write_masked_federation(tmp_path / "masked")


def test_structures_are_learnt_in_turn_and_a_run_resumes(simulate, masked, workspace, monkeypatch):
    report = simulate(masked, ONCE)
    assert [stage["new_classes"] for stage in report["stages"]] == [["red"], ["green"]]
    before, after = (stage["sites"]["east"]["structures"]["green"] for stage in report["stages"])
    assert before["dice"] == 0
    assert after["dice"] > 0.6
    assert report["summary"]["final_dice"] > 0.6
    assert report["summary"]["hd95_mm"] is None
    stop_at_commit(monkeypatch, 8)
    with pytest.raises(KeyboardInterrupt):
        simulate(masked, ONCE)
    assert outcome(simulate(masked, ONCE, resume=True), workspace) == outcome(report, workspace)


def test_dcrm_vit_segments_and_the_terminal_shows_dice(command, tiny, masked):
    flags = set_flags(tiny | MASKS | {"meta.rounds_per_epoch": 1})
    result = command("run", "--data", masked, "--method", "dcrm-vit", "--schedule", "joint", *flags)
    assert result.code == 0
    assert "Dice" in result.out
    assert "alanced" not in result.out


def test_a_mask_that_does_not_fit_stops_the_run_before_training(command, tiny, masked):
    Image.new("L", (32, 48)).save(masked / "east" / "3_mask.png")
    result = command("run", "--data", masked, *set_flags(tiny | MASKS))
    assert result.code == 2
    assert "it is 48 x 32 and the image 32 x 48" in " ".join(result.err.split())


def test_volumes_whose_masks_are_stored_another_way_round(simulate, command, tmp_path):
    site, rng, rows = tmp_path / "data" / "only", np.random.default_rng(0), []
    site.mkdir(parents=True)
    for index in range(15):
        mask, (x, y) = np.zeros((16, 20, 8), np.uint8), rng.integers(0, 3, 2)
        mask[x : x + 7, y : y + 10, :6] = 7
        image = rng.normal(100, 5, mask.shape) + 30.0 * mask
        nibabel.Nifti1Image(image, np.eye(4)).to_filename(site / f"{index}.nii")
        mirrored = nibabel.Nifti1Image(mask, np.eye(4)).as_reoriented([[0, -1], [1, 1], [2, 1]])
        mirrored.to_filename(site / f"{index}_mask.nii")
        rows.append({"file": f"{index}.nii", "mask": f"{index}_mask.nii", "acquired": 2020})
    write_table(site / "labels.csv", rows)
    volume = {"volume.size": [16, 16, 8], "volume.patch": [4, 4, 4]}
    summary = simulate(tmp_path / "data", ONCE | volume)["summary"]
    assert summary["final_dice"] > 0.8
    assert summary["hd95_mm"] < 2
    assert summary["healthy_with_mask"] is None
    assert f"{summary['hd95_mm']:.1f} mm for 'foreground'" in " ".join(
        command("report").out.split()
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["routed", "finetune", "dcrm-vit", "fedavg", "pooled"])
def test_a_structure_that_a_site_never_outlined_is_unknown_there(simulate, tmp_path, method):
    """The sites' images are alike and all show both squares. Only the first outlines the green."""
    data = tmp_path / "data"
    for year, name in enumerate("abc", start=2015):
        write_masked_site(data / name, {"red": 1, "green": 2}, border=40)
        splits = ["train"] * 16 + ["test"] * 4
        rows = [
            {"file": f"{i}.png", "mask": f"{i}_mask.png", "acquired": year, "split": split}
            for i, split in enumerate(splits)
        ]
        write_table(data / name / "labels.csv", rows)
    for path in data.glob("[bc]/*_mask.png"):
        Image.fromarray(np.uint8(np.asarray(Image.open(path)) == 1)).save(path)
    (data / "federation.toml").write_text("[structures]\nred = 1\ngreen = 2\n")
    own = {"dcrm-vit": {"meta.rounds_per_epoch": 1}, "fedavg": {"train.epochs": 6}}.get(method, {})
    sites = simulate(data, MASKS | own, method=method)["stages"][-1]["sites"]
    assert sites["a"]["structures"]["green"]["dice"] > 0.7
    assert list(sites["b"]["structures"]) == ["red"]
    assert sites["b"]["dice"] > 0.8


def test_healthy_images_get_no_mask_although_the_last_site_has_none(simulate, tmp_path):
    data = tmp_path / "data"
    splits = ["train"] * 15 + ["validation"] * 5 + ["test"] * 10
    for year, name in enumerate(("mixed", "ill"), start=2015):
        write_masked_site(data / name, {"red": 1}, border=40, cases=30)
        rows = [
            {"file": f"{i}.png", "mask": f"{i}_mask.png", "acquired": year, "split": split}
            for i, split in enumerate(splits)
            if name == "mixed" or i % 5
        ]
        write_table(data / name / "labels.csv", rows)
    report = simulate(data, ONCE)
    assert report["stages"][-1]["calibration"]["gate.foreground"] > 0
    assert report["stages"][-1]["pooled"]["healthy"] == 2
    assert report["summary"]["healthy_with_mask"] == 0
    assert report["summary"]["final_dice"] > 0.8
