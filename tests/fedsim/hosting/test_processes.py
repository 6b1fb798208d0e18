"""A program that is tethered to ours."""

import os

from fedsim.hosting.processes import tethered
from tests.helpers import ROOT
from tests.server.deploy.programs import wait_for

PROGRAM = """
import pathlib, subprocess, sys, time
def main():
    subprocess.run([sys.executable, "-c", "import sys; sys.stdin.read()"], check=True)
    pathlib.Path(sys.argv[1]).touch()
    time.sleep(600)
"""


def test_its_children_do_not_wait_on_the_tether_and_it_ends_with_the_block(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    done, path = tmp_path / "done", os.pathsep.join([str(tmp_path), str(ROOT)])
    place = {"PYTHONPATH": path}
    with tethered("program:main", [done], tmp_path, 1, quiet=True, environment=place) as process:
        wait_for(done.exists, "its child to end", 60)
        assert process.poll() is None
    assert process.returncode is not None
