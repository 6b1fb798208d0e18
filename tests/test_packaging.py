import json
import os

import pytest

import fedsim
from tests.helpers import ROOT, set_flags, start_python

EACH_TASK = """
import json, sys, fedsim
quick = json.loads(sys.argv[1]) | {"train.epochs": 1, "train.batch_size": 64, "evaluation.every": 9}
views = {"by_case": True, "region.by": "mask"}
for demo, own in {"findings": {}, "grades": {}, "views": views, "masks": {}}.items():
    print(fedsim.simulate(demo=f"lesion-{demo}", settings=quick | own, device="cpu")["task"])
"""


def succeed(*arguments, **options):
    process = start_python(*arguments, **options)
    out, err = process.communicate()
    assert process.returncode == 0, err
    return out


def install(source, target):
    """Into a folder that stands before the checkout on the path."""
    succeed(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        target,
        source,
    )
    return os.environ | {"PYTHONPATH": str(target)}


@pytest.mark.slow
def test_the_wheel_runs_outside_the_checkout(tmp_path, federation, tiny, unbroken):
    succeed("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / "dist", cwd=ROOT)
    environment = install(next(tmp_path.glob("dist/*.whl")), tmp_path / "site")
    where = succeed("-c", "import dashboard; print(dashboard.__file__)", env=environment)
    assert where.startswith(str(tmp_path))
    flags = ["--data", federation, "--device", "cpu", "--json", *set_flags(tiny)]
    report = json.loads(succeed("-m", "fedsim", "run", *flags, env=environment))
    assert report["stages"] == unbroken.report["stages"]
    assert succeed("-m", "fedsim", "report", "--html", env=environment).startswith("Wrote")
    assert (tmp_path / "site/sites/inference/evaluate/page.html").is_file()
    assert (tmp_path / "site/sites/check/page/page.html").is_file()
    assert succeed("-c", EACH_TASK, json.dumps(tiny), env=environment).split() == [
        *("multilabel", "ordinal", "classification", "segmentation")
    ]


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_it_installs_from_a_git_url(tmp_path):
    environment = install(f"git+{ROOT.as_uri()}", tmp_path / "site")
    assert succeed("-m", "fedsim", "runs", env=environment).startswith("No runs")
    assert list(tmp_path.glob("site/*/fedsim*"))


def test_completion_finds_the_public_names_before_any_is_loaded():
    code = "import fedsim; print(*(n for n in dir(fedsim) if n[0] != '_' and getattr(fedsim, n)))"
    assert succeed("-c", code).split() == fedsim.__all__[1:]


def test_a_users_own_server_module_is_named(tmp_path):
    (tmp_path / "server.py").touch()
    _, err = start_python("-c", "from fedsim import simulate").communicate()
    assert "server.py hides fedsim's package 'server'" in err
