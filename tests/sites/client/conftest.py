import pytest

from sites.client.site import release_backbone
from tests.helpers import EXACT, free_port, loosen, set_flags
from tests.sites.client.asking import configure


@pytest.fixture
def kit(command, federation, tiny, tmp_path):
    """Of a hospital that allows runs without noise, and exact counts."""
    address = f"127.0.0.1:{free_port()}"
    flags = set_flags(tiny | EXACT)
    command("deploy", "init", "server", "--data", federation, "--address", address, *flags)
    configure(tmp_path / "server" / "kits" / "north", loosen)
    command("site", "key", "server/kits/north")
    yield tmp_path / "server" / "kits" / "north"
    release_backbone()
