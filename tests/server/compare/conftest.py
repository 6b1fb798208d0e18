import json

import pytest

from fedsim.methods.registry import METHODS
from tests.helpers import for_method, set_flags, write_site


@pytest.fixture
def pair(tmp_path):
    """`pale` and `grey` look alike, so that scores differ from run to run."""
    write_site(tmp_path / "pair" / "north", {"pale": 12, "grey": 12}, "2015")
    write_site(tmp_path / "pair" / "south", {"pale": 8, "grey": 8, "red": 8}, "2020", border=200)
    return tmp_path / "pair"


@pytest.fixture
def compare(command, pair, tiny):
    def run(*arguments, code=0):
        methods = [arguments[i + 1] for i, word in enumerate(arguments) if word == "--methods"]
        trains = not methods or ({*METHODS} - {"simplecil"}) & {*methods[0].split(",")}
        settings = tiny | {"train.epochs": 2} if trains else for_method(tiny, "simplecil")
        flags = ["--data", pair, "--devices", "cpu", *set_flags(settings)]
        result = command("compare", *flags, *arguments)
        assert result.code == code, result.err
        return json.loads(result.out) if "--json" in arguments else result

    return run
