"""A method that is given as a class, above all from a notebook."""

import runpy
import sys
from pathlib import Path

import nbformat
import pytest
from IPython.core.interactiveshell import InteractiveShell
from nbclient import NotebookClient
from traitlets.config import Config

import fedsim
from fedsim.api.arguments import method_name
from fedsim.errors import InputError
from fedsim.methods.registry import method_type
from tests.docs.pages import blocks
from tests.helpers import ROOT, for_method

RIDGE = blocks("docs/own-method.md")[0].text
EXAMPLE = ROOT / "examples/tour.ipynb"


@pytest.fixture
def cells(monkeypatch, tmp_path):
    """Runs cells in IPython, and gives its names."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("FEDSIM_PATHS", str(tmp_path / "paths"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}))

    def run(*texts):
        for text in texts:
            shell.run_cell(text, store_history=True)
        return shell.user_ns

    yield run
    shell.cleanup()


def test_the_file_holds_what_the_class_uses_and_nothing_else(cells):
    names = cells(
        "import numpy as np, scipy.linalg\nfrom math import *\nSECRET = 'P-0017'\nRATE = 1",
        "%who_ls\nimport functools\n@functools.cache\ndef twice(x):\n    return 2 * helper(x)",
        "def helper(x): return np.sqrt(x) * scipy.linalg.det(np.eye(2)) * floor(RATE)",
        RIDGE,
        "RATE = 3.5; rounds = 2",
        "class Mine(Ridge):\n    rounds = rounds\n    def figure(self=None): return twice(4)",
    )
    mine = method_type(name := method_name(names["Mine"]))
    assert mine is not names["Mine"]
    assert (mine.figure(), mine.rounds, mine.settings_type().penalty) == (12, 2, 0.1)
    assert "P-0017" not in Path(name.removesuffix(":Mine")).read_text()
    assert method_name(cells("unrelated = 1", RIDGE, "RATE = 3.5")["Ridge"]) != name


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([RIDGE.replace("0.2, 0.05", "*HEAT"), "HEAT = torch.ones(2)"], "'HEAT', a Tensor"),
        ([RIDGE, "Ridge.rounds = 2"], "'Ridge' is not what the latest cells define"),
        (
            [RIDGE, "class RidgeSettings(extend.Settings):\n    penalty: float = 9"],
            "'Ridge' is not",
        ),
        ([RIDGE, "1 / 0\n" + RIDGE.replace("gram +", "gram -")], "'Ridge' is not"),
        ([f"%%time\n{RIDGE}"], "cannot be found"),
        ([RIDGE, "def f():\n    class A(Ridge): ...\n    return A\nRidge = f()"], "inside a func"),
        (["class Ridge: ..."], "Subclass fedsim.extend.Method"),
        (["Ridge = 3"], "the class itself"),
    ],
)
def test_a_class_that_a_file_would_not_give_again_is_refused(cells, texts, message):
    with pytest.raises(InputError, match=message):
        fedsim.simulate(method=cells(*texts)["Ridge"])
    assert fedsim.runs() == []


def test_a_model_gets_the_version_that_trained_it(cells, federation, tiny, monkeypatch, tmp_path):
    settings = {key: tiny[key] for key in ("backbone.name", "image.size")}
    fedsim.simulate(federation, method=cells(RIDGE)["Ridge"], settings=settings)
    image = federation / "north/images/000.png"
    expected = fedsim.predict(fedsim.export("model"), image)
    edited = cells(RIDGE.replace("/ heat", "/ -heat"))["Ridge"]
    with pytest.raises(InputError, match="keeps its own settings"):
        fedsim.simulate(method=edited, resume=True)
    assert fedsim.predict("model", image) == expected

    monkeypatch.setenv("FEDSIM_PATHS", str(tmp_path / "another machine"))
    with pytest.raises(InputError, match="FEDSIM_METHOD_FILE"):
        fedsim.load_model("model", backbone=tiny["backbone.name"], method=edited)
    model = fedsim.load_model("model", backbone=tiny["backbone.name"], method=cells(RIDGE)["Ridge"])
    assert model.predict(image) == expected


def test_a_class_from_a_module_goes_by_its_file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "a_ridge_module.py").write_text(RIDGE)
    assert (
        method_name(__import__("a_ridge_module").Ridge) == f"{tmp_path / 'a_ridge_module.py'}:Ridge"
    )


def test_a_scripts_class_is_saved_without_running_the_script_again(capsys):
    call = "from fedsim.api.arguments import method_name\nprint(method_name(Ridge))"
    Path("script.py").write_text(f"{RIDGE}\n{call}")
    runpy.run_path("script.py", run_name="__main__")
    (name,) = capsys.readouterr().out.splitlines()
    assert method_type(name).settings_type().penalty == 0.1


def test_the_example_has_no_stored_output_and_the_manuals_method():
    code = [cell for cell in nbformat.read(EXAMPLE, 4).cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)
    assert RIDGE.strip() in [cell.source for cell in code]


@pytest.mark.slow
def test_the_example_runs_in_a_kernel_and_its_runs_outlive_it(tiny, tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    notebook = nbformat.read(EXAMPLE, 4)
    (chosen,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    chosen.source = f"SETTINGS = {for_method(tiny, 'simplecil') | {'backbone.top_blocks': 2}!r}"
    NotebookClient(notebook, timeout=240).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert [each for each in outputs if "text" in each and "TqdmWarning" not in each.text] == []
    outputs = [output for output in outputs if "data" in output]
    (report,) = [each.data for each in outputs if "Sites so far" in each.data["text/plain"]]
    assert "Sites so far" in report["text/html"]

    own = fedsim.report()
    assert own["method"].endswith("Ridge.py:Ridge")
    assert fedsim.repeat()["stages"] == own["stages"]
    rows = fedsim.predict(fedsim.export("ridge"), ["images/west-000.png", "images/west-001.png"])
    assert [row["label"] for row in rows] == ["benign", "malignant"]
