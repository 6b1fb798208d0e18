import pytest

from sites.client.site import release_backbone
from tests.helpers import free_port, set_flags


@pytest.fixture
def kit(command, federation, tiny, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    command(
        "deploy", "init", "server", "--data", federation, "--address", address, *set_flags(tiny)
    )
    command("site", "key", "server/kits/north")
    yield tmp_path / "server" / "kits" / "north"
    release_backbone()
