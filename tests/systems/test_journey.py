"""A model's whole life, with Windows' rules for files and a console in its Western code page."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from fedsim.io.names import is_device
from tests.helpers import ROOT, set_flags, start_python, write_federation, write_site

SITE, CLASS = "東京 Łódź", "良性"


def strictly(*commands):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "PYTHONPATH": str(ROOT)}
    arguments = "-X", "warn_default_encoding", "-m", "tests.systems.strict", json.dumps(commands)
    process = start_python(
        *arguments, env=environment | {"PYTHONUTF8": "0", "FEDSIM_PATHS": "paths"}
    )
    return (*process.communicate(), process.returncode)


@pytest.mark.slow
def test_no_open_file_is_changed_and_every_name_is_fit_and_shown(tiny, tmp_path):
    write_site(write_federation(tmp_path / "trio") / SITE, {"red": 10, CLASS: 10}, "2023")
    settings = set_flags(tiny | {"train.epochs": 1, "save_case_scores": "true"})
    out, err, code = strictly(
        ["run", "--data", "trio", "--device", "cpu", *settings],
        ["run", "--resume"],
        ["export", "--to", "model"],
        ["predict", "model", f"trio/{SITE}/images", "--attention", "overlays"],
        ["erase", "--site", SITE, "--patient", "red3"],
        ["runs", "delete", "RUN", "--yes"],
        ["cache", "--erase-patient-data"],
    )
    assert code == 0, err
    assert all([SITE in out, CLASS in out, SITE in err])
    refused, written = json.loads(Path("seen.json").read_bytes())
    # A run's lock, an empty file, is held while it is deleted. So the rules were in force.
    assert {Path(file).name for file in refused} == ({"lock"} if sys.platform == "linux" else set())
    for path in (Path(file).relative_to(tmp_path) for file in written):
        assert not [n for n in path.parts if is_device(n) or re.search(r'[<>:"|?*\\]|[. ]$', n)]
        # Of Windows' 260 characters, that leaves 100 for the place of the cache or the workspace.
        assert len(str(path)) <= 160
