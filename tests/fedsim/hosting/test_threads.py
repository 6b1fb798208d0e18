import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads what GNU's OpenMP prints")
@pytest.mark.parametrize("own", [{}, {"OMP_WAIT_POLICY": "ACTIVE"}])
def test_torchs_threads_hardly_spin_unless_the_user_wants_it(own):
    rest = {key: value for key, value in os.environ.items() if "OMP_" not in key}
    command = [sys.executable, "-c", "import server.run, torch"]
    environment = rest | own | {"OMP_DISPLAY_ENV": "VERBOSE"}
    told = subprocess.run(
        command, env=environment, cwd=ROOT, capture_output=True, text=True, check=True
    )
    spins = int(told.stderr.partition("GOMP_SPINCOUNT = '")[2].partition("'")[0])
    assert spins > 1_000_000 if own else spins <= 2000
