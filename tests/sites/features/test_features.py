import os
import shutil

import pytest
import torch
from torch.testing import assert_close

from fedsim.methods.resolving import resolve_settings
from fedsim.tensors import from_bytes, to_bytes
from sites.cases.reading import case_fingerprint
from sites.catalogue.case import Case
from sites.errors import DataChangedError
from sites.features.frozen import FeatureCache, Resident, Source
from sites.features.preprocessing import preprocess
from sites.imaging import read_scan
from tests.helpers import SIDE, write_site


@pytest.fixture
def sources(tmp_path):
    cases = [Case(row["file"], "red") for row in write_site(tmp_path / "site", {"red": 3})]
    return [Source(case, case_fingerprint(tmp_path / "site", case), False) for case in cases]


@pytest.fixture
def cache(tmp_path, backbone):
    def make(**values):
        settings = resolve_settings({"image.size": SIDE} | values)
        return FeatureCache(tmp_path / "cache", tmp_path / "site", backbone, settings)

    return make


def test_cached_features_are_the_backbones_and_need_no_image(cache, backbone, sources, tmp_path):
    settings = resolve_settings({"image.size": SIDE})
    images = [preprocess(read_scan(tmp_path / "site" / s.case.file), settings) for s in sources]
    cache().fill(sources)
    shutil.rmtree(tmp_path / "site")
    fresh = backbone.encode(torch.stack(images))._replace(pixels=torch.empty(len(images), 0))
    assert_close(cache().load(sources), fresh, rtol=1e-3, atol=1e-4)


def test_other_weights_or_preprocessing_miss_the_cache(cache, backbone, sources, tmp_path):
    cache().fill(sources)
    shutil.rmtree(tmp_path / "site")
    others = [cache(**{"image.fit": "crop"}), cache(**{"volume.embedding": "random"})]
    backbone.fingerprint = "other weights"
    for other in (*others, cache()):
        with pytest.raises(DataChangedError, match="are missing"):
            other.fill(sources)


def kept(folder, sources):
    return [any(folder.rglob(f"{source.digest}.*")) for source in sources]


def zeroed(entry, _other):
    content = entry.read_bytes()
    entry.write_bytes(content[:-400] + bytes(400))


def without_checksum(entry, _other):
    entry.write_bytes(to_bytes(from_bytes(entry.read_bytes())))


DAMAGE = {
    "emptied": lambda entry, _: entry.write_bytes(b""),
    "zeroed": zeroed,
    "swapped": lambda entry, other: shutil.copy(other, entry),
    "rewritten": lambda entry, other: entry.write_bytes(to_bytes(from_bytes(other.read_bytes()))),
}


def entries(folder, sources):
    return [next(folder.rglob(f"{source.digest}.*")) for source in sources]


def loaded(cache, sources):
    cache.fill(sources)
    return cache.load(sources)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_computed_again_from_its_own_image(cache, sources, tmp_path, damage):
    before = loaded(cache(), sources)
    DAMAGE[damage](*entries(tmp_path, sources[:2]))
    (tmp_path / "site" / sources[1].case.file).unlink()
    assert_close(loaded(cache(), sources), before, rtol=0, atol=0)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_whose_image_is_gone_is_refused(cache, sources, tmp_path, damage):
    cache().fill(sources)
    DAMAGE[damage](*entries(tmp_path, sources[:2]))
    shutil.rmtree(tmp_path / "site")
    with pytest.raises(DataChangedError, match=r"features of images/000\.png are damaged"):
        loaded(cache(), sources)


def test_an_entry_without_a_checksum_serves_only_an_old_run_that_lacks_its_image(
    cache, sources, tmp_path
):
    old = {"image.version": 1}
    before = loaded(cache(**old), sources)
    first, second, _ = entries(tmp_path, sources)
    DAMAGE["rewritten"](first, second)
    without_checksum(second, None)
    (tmp_path / "site" / sources[1].case.file).unlink()
    assert_close(loaded(cache(**old), sources), before, rtol=0, atol=0)
    for damage in (without_checksum, zeroed):
        damage(second, None)
    with pytest.raises(DataChangedError, match="are damaged"):
        loaded(cache(**old), sources)


def test_an_entry_without_summaries_is_renewed_only_for_a_head_that_reads_them(
    cache, sources, tmp_path
):
    before = loaded(cache(), sources)
    for source in sources:
        entry = cache()._entry(source)
        entry.save_tensors({k: v for k, v in entry.tensors().items() if k != "summaries"})
    (tmp_path / "site").rename(tmp_path / "away")
    assert torch.equal(loaded(cache(**{"head.version": 1}), sources).final, before.final)
    (tmp_path / "away").rename(tmp_path / "site")
    assert_close(loaded(cache(), sources), before, rtol=0, atol=0)


def test_a_changed_file_is_never_cached_under_its_old_fingerprint(cache, sources, tmp_path):
    shutil.copy(tmp_path / "site/images/001.png", tmp_path / "site/images/000.png")
    with pytest.raises(DataChangedError, match=r"000\.png"):
        cache().fill(sources)


def test_above_the_limit_the_longest_unused_features_go(cache, sources, tmp_path, monkeypatch):
    old, used, new = sources
    cache().fill([old, used])
    for entry in (tmp_path / "cache").rglob("*.safetensors"):
        os.utime(entry, (0, 100 if old.digest in entry.name else 0))
    monkeypatch.setenv("FEDSIM_CACHE_GB", str(2.5 * entry.stat().st_size / 1e9))
    cache().fill([used])
    cache().fill([new])
    assert kept(tmp_path, sources) == [False, True, True]


def test_the_features_in_use_stay_whatever_the_limit(cache, sources, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSIM_CACHE_GB", "1e-9")
    cache().fill(sources)
    assert all(kept(tmp_path, sources))


def test_resident_features_are_read_once_until_newer_ones_push_them_out():
    resident, reads = Resident(torch.device("cpu"), budget=8), []
    for key in "abacab":
        entry = resident.get(key, lambda key=key: reads.append(key) or {key: torch.zeros(1)})
        assert list(entry) == [key]
    assert reads == ["a", "b", "c", "b"]
