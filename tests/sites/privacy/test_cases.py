"""Regions and joined cases at deployed sites."""

import pytest

from tests.helpers import EXACT, alike, loosen
from tests.sites.client.asking import configure
from tests.sites.studies.views import BOTH, write_pair


@pytest.mark.slow
def test_kits_give_the_simulations_model(deploy, simulate, tmp_path, workspace):
    pair, settings = write_pair(tmp_path / "pair"), BOTH | {"train.epochs": 1}
    hospitals = deploy(EXACT, pair)
    for kit in hospitals.kits.values():
        configure(kit, loosen)
    deployed = alike(hospitals.run(settings), hospitals.workspace.folder)
    assert deployed[1] == alike(simulate(pair, settings), workspace)[1]
    assert deployed[0]["sites"]["east"]["cases"] == 24
