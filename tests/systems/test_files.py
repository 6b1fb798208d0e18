"""The branches for Windows and macOS, as far as another system can take them."""

import ast
import os
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedsim.hosting import console
from fedsim.hosting.addresses import is_address
from fedsim.io import files, names
from fedsim.methods.own import own_method
from tests.test_layout import nodes


@pytest.fixture
def windows(monkeypatch):
    for module in (console, files, names):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32"))


@pytest.fixture
def reader(monkeypatch, tmp_path):
    """Has a file open, as Windows would see it, until its `seconds` have been slept away."""
    held = SimpleNamespace(file=tmp_path / "held" / "file", seconds=0.3)
    files.write_atomically(held.file, b"old")

    def sleep(seconds):
        held.seconds -= seconds

    def guarded(change):
        def refusing(*paths, **options):
            if held.file in paths and held.seconds > 0:
                raise PermissionError(13, "The file is being used")
            return change(*paths, **options)

        return refusing

    monkeypatch.setattr(files, "time", SimpleNamespace(sleep=sleep))
    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, guarded(getattr(Path, name)))
    return held


@pytest.mark.parametrize("secret", [False, True])
def test_a_reader_is_waited_for_but_not_for_ever(windows, reader, secret):
    files.write_atomically(reader.file, b"new", secret=secret)
    reader.seconds = 60
    with pytest.raises(PermissionError):
        files.write_atomically(reader.file, b"newer", secret=secret)
    assert [file.read_bytes() for file in reader.file.parent.iterdir()] == [b"new"]
    reader.seconds = 0.3
    files.remove(reader.file)
    assert not reader.file.exists()


@pytest.mark.skipif(os.name == "nt", reason="a folder's rights show as a mode only elsewhere")
def test_on_windows_a_secret_is_made_in_a_private_folder(windows, monkeypatch, tmp_path):
    (kit := tmp_path / "kit").mkdir(0o755)
    modes, move = [], files.move
    monkeypatch.setattr(files, "move", lambda a, b: modes.append(a.parent.stat()) or move(a, b))
    files.write_atomically(kit / "site.key", b"key", secret=True)
    assert [each.st_mode & 0o077 for each in modes] == [0]


ODD = ["CON", "nul.txt", "Aux .x", "St. Mary.", "St. Mary", "a ", "a", "..", "東" * 200, "東" * 199]


def test_a_sites_name_gives_a_folder_of_its_own_that_windows_allows(windows):
    made = [names.folder_name(text) for text in [*ODD, 'a/b\\c:*?"<>|']]
    assert len({name.rstrip(". ").lower() for name in made}) == len(made)
    for name in made:
        assert name.partition(".")[0].strip().lower() not in ("con", "nul", "aux")
        assert len(name) <= 80
        assert name == name.rstrip(". ").translate(dict.fromkeys(b'/\\:*?"<>|'))


def test_a_sites_name_gives_a_folder_of_its_own_here(tmp_path):
    for text in ODD:
        (tmp_path / "scores" / names.folder_name(text)).mkdir(parents=True)
    assert len([*(tmp_path / "scores").iterdir()]) == len(ODD)
    assert names.folder_name("St. Mary/2") == "St. Mary%2F2"  # As caches have it.


def test_a_folder_is_known_under_another_spelling(tmp_path):
    (tmp_path / "north" / "images").mkdir(parents=True)
    if not (other := tmp_path / "North").exists():  # Where the disk tells the two apart.
        other.symlink_to("north")
    assert names.lies_in(other / "images" / "new", tmp_path / "north")
    assert not names.lies_in(tmp_path, tmp_path / "north")
    assert not names.lies_in(tmp_path / "northern", tmp_path / "north")


@pytest.mark.parametrize(
    ("word", "written"),
    [
        (r"C:\runs\a-1", r"C:\runs\a-1"),
        ("A&E", '"A&E"'),
        ("a|b>c^(d);e,f", '"a|b>c^(d);e,f"'),
        ("", '""'),
        ("C:\\my runs\\", '"C:\\my runs\\\\"'),
        ('classes=["a&b"]', '"classes=[""a&b""]"'),
    ],
)
def test_a_command_for_windows_leaves_its_shell_nothing_to_act_on(windows, word, written):
    assert console.quote("fedsim", word) == f"fedsim {written}"


@pytest.mark.skipif(sys.platform == "win32", reason="its shell is not POSIX's")
def test_a_command_for_a_posix_shell_gives_its_words_back():
    assert shlex.split(console.quote("A&E", "", "St Mary's")) == ["A&E", "", "St Mary's"]


def test_a_drive_is_neither_a_host_nor_a_methods_file():
    assert own_method(r"C:\my\method.py:Mine") == (Path(r"C:\my\method.py"), "Mine")
    assert own_method(r"C:\my\method.py") is None
    assert not any(map(is_address, [r"C:\trial", "C:/8443", r"C:\8443", r"\\host\trial:1"]))


def test_no_text_is_read_or_written_in_the_systems_own_encoding():
    def is_unstated(call):
        name = call.func.attr if isinstance(call.func, ast.Attribute) else ""
        stated = any(keyword.arg == "encoding" for keyword in call.keywords)
        return not stated and len(call.args) == {"read_text": 0, "write_text": 1}.get(name)

    assert is_unstated(ast.parse("path.write_text('é')").body[0].value)
    assert [(str(path), call.lineno) for path, call in nodes(ast.Call) if is_unstated(call)] == []
