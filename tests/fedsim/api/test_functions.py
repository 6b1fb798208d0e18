"""Each command has a function, which takes its options and returns what --json prints."""

import inspect
import json
import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer

import fedsim
from fedsim import cli
from fedsim.cli.program import group
from fedsim.errors import InputError
from tests.docs.pages import read
from tests.helpers import for_method, set_flags, start_python, write_site

LEFT_TO_THE_SHELL = {"dashboard", "deploy", "site"}
FUNCTIONS = {"run": "simulate", "import": "import_dataset", "runs delete": "delete_run"}
ARGUMENTS = {
    "form": "format",
    "assignments": "settings",
    "run_id": "run",
    "varied": "vary",
    "factors": "search",
    "given": "folder",
    "everything": "erase_patient_data",
    ("run", "run_id"): "resume",
    ("report", "to"): "html",
}
OF_THE_TERMINAL = {"as_json", "as_csv", "yes"}


def commands():
    found = dict(typer.main.get_command(group(cli._COMMANDS)).commands)
    for name in found.keys() - LEFT_TO_THE_SHELL:
        found |= {f"{name} {n}": c for n, c in getattr(found[name], "commands", {}).items()}
    return {name: found[name] for name in found.keys() - LEFT_TO_THE_SHELL}


@pytest.mark.parametrize("name", sorted(commands()))
def test_a_command_has_a_function_with_all_its_options(name):
    own = FUNCTIONS.get(name, name.replace("-", "_"))
    assert own in dir(fedsim)
    function = getattr(fedsim, own)
    options = {option.name for option in commands()[name].params} - OF_THE_TERMINAL
    wanted = {ARGUMENTS.get((name, each), ARGUMENTS.get(each, each)) for each in options}
    assert wanted - inspect.signature(function).parameters.keys() == set()
    assert inspect.getdoc(function)
    assert f"`{own}`" in read("docs/notebook.md")


def test_no_function_has_the_name_of_a_module_which_would_replace_it():
    for package in (fedsim, fedsim.api):
        modules = {module.name for module in pkgutil.iter_modules(package.__path__)}
        assert modules & {*fedsim.__all__} <= {"errors", "extend"}


def test_looking_at_the_functions_imports_nothing_heavy():
    code = (
        "import sys, fedsim; alone = set(sys.modules);"
        "[getattr(fedsim, name) for name in dir(fedsim) if name != 'extend'];"
        "print(*{'rich', 'fedsim.api'} & alone, *{'torch', 'pandas', 'server'} & {*sys.modules})"
    )
    assert start_python("-c", code).communicate() == ("\n", "")


def test_functions_that_read_return_what_json_prints(command, classifier, monkeypatch):
    model, data, cache = classifier.model, classifier.data, classifier.cache
    monkeypatch.setenv("FEDSIM_WORKSPACE", str(classifier.workspace))
    write_site(west := Path("west"), {"red": 12, "ash": 12})
    image = "west/images/000.png"
    pairs = [
        (["report"], fedsim.report()),
        (["runs"], fedsim.runs()),
        (["check", data, "--set", "seed=1"], fedsim.check(data, settings={"seed": 1})),
        (["split", data, "--site", "east"], fedsim.split(data, site="east")),
        (["predict", model, image, "--site", "east"], fedsim.predict(model, image, site="east")),
        (
            ["zero-shot", model, image, "--prompt", "a", "--prompt", "b"],
            fedsim.zero_shot(model, image, ["a", "b"]),
        ),
        (
            ["evaluate", model, west, "--sensitivity", "0.9"],
            fedsim.evaluate(model, west, sensitivity=0.9, to="own.html", case_scores="own.csv"),
        ),
        (
            ["monitor", model, west, "--cache", cache],
            fedsim.monitor(shutil.copytree(model, "copy"), west, cache=cache, workspace=None),
        ),
        (["audit", "--data", data], fedsim.audit(data)),
    ]
    for words, result in pairs:
        assert json.loads(command(*words, "--json").out) == json.loads(json.dumps(result)), words
    assert Path("own.html").read_bytes() == Path("evaluation.html").read_bytes()
    assert len(Path("own.csv").read_text().splitlines()) == 25


def test_a_problem_in_the_data_is_returned_by_check_and_raised_by_a_run(federation, simulate):
    (federation / "east/images/003.png").unlink()
    assert fedsim.check(federation)["can_run"] is False
    with pytest.raises(InputError):
        simulate(federation)


def test_studies_take_lists_where_the_commands_take_text(command, federation, tiny):
    settings = for_method(tiny, "simplecil")
    where = ["--data", federation, "--dry-run", "--json"]
    flags = ["--methods", "routed,local", "--seeds", "5-5", "--vary", "image.fit=crop,pad"]
    plan = fedsim.compare(
        federation,
        methods=["routed", "local"],
        seeds=np.array([5]),
        vary={"image.fit": ["crop", "pad"]},
        settings=tiny,
        dry_run=True,
    )
    assert plan == json.loads(command("compare", *where, *flags, *set_flags(tiny)).out)
    assert [job["settings"]["seed"] for job in plan] == [5] * 4
    plan = fedsim.validate(federation, method="simplecil", seeds=1, settings=settings, dry_run=True)
    flags = ["--method", "simplecil", "--seeds", "1", *set_flags(settings)]
    assert plan == json.loads(command("validate", *where, *flags).out)
    result = fedsim.compare(federation, methods="simplecil", seeds=1, settings=settings, to="out")
    assert result["failed"] == []
    assert list(Path("out").glob("*.csv"))
    ranking = fedsim.backbones(tiny["backbone.name"], federation, settings={"image.size": 16})
    assert [each["name"] for each in ranking["ranking"]] == [tiny["backbone.name"]]
    with pytest.raises(InputError, match="no whole download"):
        fedsim.reproduce("dk-ddil", federation)


def test_import_and_the_cache(federation, simulate):
    dealt = fedsim.import_dataset("site", federation / "central", "dealt", deal=2)
    assert len(fedsim.check(dealt)["sites"]) == 2
    simulate(federation, method="simplecil")
    before = fedsim.cache()["kept"]
    assert fedsim.cache(clear=True)["erased"]["features"] == before["features"] > 0
    assert fedsim.cache()["kept"] == before | {"features": 0}


@pytest.mark.slow
def test_a_private_model_is_finished_as_by_the_command(command, federation, simulate):
    write_site(data := Path("large/north"), {"red": 60, "green": 60})
    simulate(data.parent, {"privacy.epsilon": 8})
    result = fedsim.finish(fedsim.export("shared"), data, "own")
    printed = command("finish", "shared", "--data", data, "--to", "same", "--json").out
    assert json.loads(printed) == json.loads(json.dumps(result))
    assert fedsim.predict("own", data / "images/000.png")[0]["label"] == "red"
