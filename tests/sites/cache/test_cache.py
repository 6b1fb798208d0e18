import shutil

import pytest
import torch
from pydantic import BaseModel

from sites.cache.entry import Entry
from sites.cache.folder import cache_folder, in_use

PARTS = {"features", "demos", "runs", "splits", "scores"}


class Labels(BaseModel):
    labels: list[str]


KINDS = {
    "tensors": (
        lambda entry: entry.save_tensors({"a": torch.ones(2)}),
        lambda entry: entry.tensors(),
    ),
    "record": (
        lambda entry: entry.save_record(Labels(labels=["0" * 64, "é"])),
        lambda entry: entry.record(Labels),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_entry_is_not_read_with_any_bit_flipped_or_under_another_name(tmp_path, kind):
    (save, read), entry = KINDS[kind], Entry(tmp_path / "old", "a/first")
    assert read(entry) is None
    save(entry)
    shutil.copytree(tmp_path / "old", tmp_path / "moved")
    assert read(Entry(tmp_path / "moved", "a/first"))
    shutil.copy(entry.path, tmp_path / "old/a/second")
    assert read(Entry(tmp_path / "old", "a/second")) is None
    content = entry.path.read_bytes()
    for place, byte in enumerate(content):
        entry.path.write_bytes(content[:place] + bytes([byte ^ 1]) + content[place + 1 :])
        assert read(entry) is None


def test_unchecked_accepts_a_missing_checksum_but_not_a_wrong_one(tmp_path):
    entry, labels = Entry(tmp_path, "entry"), Labels(labels=["benign"])
    entry.path.write_text(labels.model_dump_json())
    assert (entry.record(Labels), entry.record(Labels, unchecked=True)) == (None, labels)
    entry.save_record(labels)
    entry.path.write_bytes(entry.path.read_bytes().replace(b"benign", b"normal"))
    assert entry.record(Labels, unchecked=True) is None


def filled(folder):
    for part in PARTS:
        (folder / part).mkdir(parents=True)
        (folder / part / "file").write_bytes(bytes(200_000))
    return lambda: {path.parent.name for path in folder.glob("*/file")}


def test_clearing_keeps_what_cannot_be_made_again_and_says_how_to_erase_it(command):
    left = filled(cache_folder())
    assert "0.2 MB  Case lists" in command("cache").out
    assert left() == PARTS
    erased, kept = command("cache", "--clear").out.split("Kept in")
    assert left() == {"runs", "splits", "scores"}
    assert "Features" in erased
    assert "Scores for each case" in kept
    assert "--erase-patient-data" in kept
    assert "Kept" not in command("cache", "--erase-patient-data").out
    assert left() == set()


@pytest.mark.parametrize("option", ["--clear", "--erase-patient-data"])
def test_nothing_is_erased_under_a_run_or_outside_a_cache(command, tmp_path, option):
    left, mine = filled(cache_folder()), filled(tmp_path / "mine")
    with in_use(cache_folder()):
        with in_use(cache_folder()):
            pass
        assert "is using" in command("cache", option).err
    assert command("cache", option, "--cache", tmp_path / "mine").code == 2
    assert left() == mine() == PARTS
    (cache_folder() / "locks" / "killed.user").touch()
    assert command("cache", option).code == 0


def test_a_bad_size_limit_is_named(command, monkeypatch):
    monkeypatch.setenv("FEDSIM_CACHE_GB", "lots")
    assert "FEDSIM_CACHE_GB is 'lots'" in command("cache").err
