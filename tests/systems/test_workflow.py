"""The workflow runs elsewhere. Here its commands are held against what exists."""

import importlib.util
import shlex

import yaml

from tests.docs.reader import Reader
from tests.helpers import ROOT

JOBS = yaml.safe_load((ROOT / ".github/workflows/tests.yaml").read_bytes())["jobs"]


def commands(job):
    lines = (line for step in JOBS[job]["steps"] for line in step.get("run", "").splitlines())
    return [[word for word in shlex.split(line) if word != "CI="] for line in lines]


def test_it_tests_three_systems_with_programs_and_files_that_exist():
    systems = [each["system"] for each in JOBS["test"]["strategy"]["matrix"]["include"]]
    assert sorted(name.partition("-")[0] for name in systems) == ["macos", "ubuntu", "windows"]
    assert any("pytest" in words for words in commands("test"))
    for python, flag, module, *rest in commands("test"):
        assert (python, flag) == ("python", "-m")
        assert importlib.util.find_spec(module), module
        assert all((ROOT / word).exists() for word in rest if "/" in word or word.endswith(".txt"))


def test_it_runs_the_image_that_it_builds(command, tiny):
    words = commands("image")[-1]
    start = words.index("fedsim")
    services = yaml.safe_load((ROOT / "compose.yaml").read_bytes())["services"]
    assert words[start - 1] == services["prepare"]["image"]
    Reader(command, tiny).parse(words[start + 1 :])
