"""What each release wrote must open in every later one. Mend the code, never these folders."""

import json
import shutil
from pathlib import Path

import pytest

import fedsim
from fedsim.errors import InputError
from fedsim.settings.files import flatten

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def expected(request, tmp_path):
    """With the release's files in the working folder: opening a workspace may migrate it."""
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    return json.loads((tmp_path / "expected.json").read_text())


def check_kept(now, then):
    """Keys may have been added. Another processor changes the last digits."""
    now, then = flatten(now), flatten(then)
    for key, value in then.items():
        assert now[key] == pytest.approx(value, abs=5e-3), key


def check_predictions(folder, expected):
    rows = fedsim.load_model(folder, backbone="backbone", device="cpu").predict("images")
    for row, then in zip(rows, expected["predictions"], strict=True):
        check_kept(row | {"file": Path(row["file"]).name}, then)


def test_this_version_is_on_record():
    assert fedsim.__version__ in [folder.name for folder in RELEASES]


def test_its_model_gives_the_same_answers(expected):
    with pytest.raises(InputError, match="Give --backbone a copy"):
        fedsim.load_model("model")
    check_predictions("model", expected)


def test_its_workspace_gives_the_same_report_and_model(command, expected):
    report = json.loads(command("report", "--json").out)
    if report["stages"][-1]["pooled"]["n"] < 10:  # Up to 0.2, so few patients had intervals too.
        expected["report"]["summary"]["intervals"] = dict.fromkeys(report["summary"]["intervals"])
    check_kept(report, expected["report"])
    assert expected["report"]["run"] in command("runs").out
    assert command("export", "--to", "again").code == 0
    check_predictions("again", expected)


def test_its_model_of_volumes_draws_the_same_mask(expected):
    (row,) = fedsim.load_model("masks", backbone="backbone", device="cpu").predict("volume.nii")
    assert all(expected["structures"].values())
    assert row["structures"] == pytest.approx(expected["structures"], rel=0.01)
