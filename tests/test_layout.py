"""Rules of the source tree that import-linter cannot state."""

import ast
import re
import sys
import tomllib
from collections import Counter
from importlib.metadata import packages_distributions
from typing import get_args

from fedsim.settings.sections import TaskName
from fedsim.tasks import TASKS
from tests.helpers import ROOT

PACKAGES = ("dashboard", "fedsim", "server", "sites")
SOURCE = {
    path.relative_to(ROOT): ast.parse(path.read_text(encoding="utf-8"))
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
}


def nodes(*kinds):
    return [(p, n) for p, tree in SOURCE.items() for n in ast.walk(tree) if isinstance(n, kinds)]


def imports():
    """Each file with the parts of a dotted name that it imports."""
    for path, node in nodes(ast.Import, ast.ImportFrom):
        for alias in node.names:
            yield (
                path,
                [*filter(None, getattr(node, "module", "").split(".")), *alias.name.split(".")],
            )


def test_no_package_has_more_than_ten_files():
    sizes = Counter(path.parent for path in SOURCE)
    assert len(sizes) > len(PACKAGES)
    assert [folder for folder, size in sizes.items() if size > 10] == []


def test_a_room_is_entered_only_by_what_its_face_names():
    faces = {
        path.parts[:2]: ast.literal_eval(node.value)
        for path, node in nodes(ast.Assign)
        if path.parts[2:] == ("__init__.py",) and ast.unparse(node.targets) == "__all__"
    }
    assert faces.keys() == {path.parts[:2] for path in SOURCE if path.parts[2:]}
    del faces["sites", "imaging"]  # Its face is what users may import.
    entered = [
        (str(path), ".".join(name))
        for path, name in imports()
        if (room := tuple(name[:2])) in faces and room != path.parts[:2]
        if not set(name[2:3]) <= set(faces[room])
    ]
    assert entered == []


def test_only_the_tasks_know_a_task_by_its_name():
    assert set(TASKS) == set(get_args(TaskName))
    asking = {
        str(path)
        for path, node in nodes(ast.Compare, ast.Dict, ast.Match)
        for part in ast.walk(node)
        if isinstance(part, ast.Constant) and part.value in TASKS
    }
    # Which methods do a task, and the demo of one.
    allowed = re.compile(r"fedsim.(tasks|methods.registry)|sites.demos")
    assert [path for path in asking if not allowed.match(path)] == []


def test_neither_the_server_nor_the_reports_ask_what_a_target_is():
    asking = {path.parts[:2] for path, node in nodes(ast.Attribute) if node.attr == "has_masks"}
    assert {room for room in asking if room[0] != "sites"} == {
        ("dashboard", "screen"),  # The page for trying an image.
        ("fedsim", "admission"),
        ("fedsim", "cli"),
        ("fedsim", "methods"),
    }


def test_one_place_steps_an_optimiser_over_batches():
    def using(name):
        return {path.as_posix() for path, node in nodes(ast.Attribute) if node.attr == name}

    assert using("backward") == {"fedsim/training/optimiser.py"}
    assert using("autograd") == {"fedsim/methods/dcrm_vit/meta.py"}  # It takes no step at a site.


def test_every_library_that_is_imported_is_declared():
    def plain(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = (names for extra, names in project["optional-dependencies"].items() if extra != "dev")
    declared = {plain(name) for names in (project["dependencies"], *extras) for name in names}
    providers = packages_distributions()
    used = {name[0] for _, name in imports()} - {*PACKAGES, *sys.stdlib_module_names}
    assert "torch" in used
    assert [name for name in used if declared.isdisjoint(map(plain, providers[name]))] == []
