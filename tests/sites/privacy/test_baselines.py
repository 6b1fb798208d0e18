"""The baselines at deployed sites."""

import pytest

from fedsim.methods.registry import KEEPING, METHODS
from fedsim.methods.resolving import resolve_settings
from sites.client.kit import Kit, NotAllowedError
from tests.helpers import EXACT, alike, for_method, loosen, write_site
from tests.sites.client.asking import configure

STAGED = [name for name, tasks in METHODS.items() if tasks["classification"].count(".") > 1]


@pytest.fixture
def hospitals(deploy, tmp_path):
    write_site(tmp_path / "pair" / "north", {"red": 8, "green": 8}, "2015")
    write_site(tmp_path / "pair" / "east", {"green": 8, "blue": 8}, "2019", border=128)
    hospitals = deploy(EXACT, tmp_path / "pair")
    for kit in hospitals.kits.values():
        configure(kit, loosen)
    return hospitals


@pytest.mark.slow
@pytest.mark.parametrize("method", [name for name in STAGED if name not in KEEPING])
def test_each_gives_the_simulations_model(hospitals, simulate, tmp_path, workspace, method):
    settings = for_method({"method": method, "train.epochs": 2}, method)
    deployed = alike(hospitals.run(settings), hospitals.workspace.folder)
    assert deployed[1] == alike(simulate(tmp_path / "pair", settings), workspace)[1]


@pytest.mark.parametrize("method", KEEPING)
def test_no_site_sends_single_cases_whatever_the_server_asks(hospitals, tiny, method):
    settings = resolve_settings(for_method(tiny, method) | {"method": method})
    with pytest.raises(NotAllowedError, match="breaks the rules"):
        Kit.open({"kit": str(hospitals.kits["north"])}).resolve(settings.model_dump(mode="json"))
