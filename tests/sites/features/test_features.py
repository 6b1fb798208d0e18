import os
import shutil
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

from fedsim.fingerprints import fingerprint
from fedsim.io.files import write_atomically
from fedsim.methods.resolving import resolve_settings
from fedsim.tensors import from_bytes, to_bytes
from sites.cache import shards
from sites.cache.entry import Entry
from sites.cases.reading import case_fingerprint
from sites.catalogue.case import Case
from sites.catalogue.federation import read_federation
from sites.errors import DataChangedError
from sites.features import head_start, resident
from sites.features.dataset import Dataset
from sites.features.frozen import FeatureCache, Source
from sites.features.head_start import HeadStart
from sites.features.preprocessing import preprocess, preprocessing_fingerprint
from sites.gate import admit_site
from sites.imaging import opening, read_scan
from tests.helpers import SIDE, write_masked_site, write_site


@pytest.fixture
def sources(tmp_path):
    cases = [Case(row["file"], "red") for row in write_site(tmp_path / "site", {"red": 3})]
    return [Source(case, case_fingerprint(tmp_path / "site", case), False) for case in cases]


EXACTLY = {"rtol": 0, "atol": 0}


@pytest.fixture
def cache(tmp_path, backbone):
    """As a new process would open it."""

    def make(root=tmp_path / "site", **values):
        resident._residents.clear()
        settings = resolve_settings({"image.size": SIDE} | values)
        return FeatureCache(tmp_path / "cache", root, backbone, settings)

    return make


def loaded(cache, sources):
    return cache.loader(sources)(range(len(sources)))


def files(folder):
    return sorted(folder.rglob("*.shard"))


def test_cached_features_are_the_backbones_and_need_no_image(cache, backbone, sources, tmp_path):
    settings = resolve_settings({"image.size": SIDE})
    images = [preprocess(read_scan(tmp_path / "site" / s.case.file), settings) for s in sources]
    cache().loader(sources)
    shutil.rmtree(tmp_path / "site")
    fresh = backbone.encode(torch.stack(images))._replace(pixels=torch.empty(len(images), 0))
    assert_close(loaded(cache(), sources), fresh, rtol=1e-3, atol=1e-4)
    assert len(files(tmp_path)) == 1


@pytest.mark.parametrize("budget", [0, 2**26])
def test_rows_come_in_the_order_asked_from_the_disk_or_from_memory(
    cache, sources, tmp_path, monkeypatch, budget
):
    monkeypatch.setattr(resident, "_WITHOUT_A_GPU", budget)
    alone = [loaded(cache(), [source]).tokens[0] for source in sources]
    assert len(files(tmp_path)) == 3
    load, order = cache().loader(sources), [2, 0, 2, 1]
    assert_close(load(order).tokens, torch.stack(alone)[order], **EXACTLY)
    for folder in ("site", "cache"):
        shutil.rmtree(tmp_path / folder)
    if budget:
        assert_close(load([1]).tokens[0], alone[1], **EXACTLY)
    else:
        with pytest.raises(DataChangedError, match="missing or damaged"):
            load([1])


def test_other_weights_or_preprocessing_miss_the_cache(cache, backbone, sources, tmp_path):
    cache().loader(sources)
    shutil.rmtree(tmp_path / "site")
    others = [cache(**{"image.fit": "crop"}), cache(**{"volume.embedding": "random"})]
    backbone.fingerprint = "other weights"
    for other in (*others, cache()):
        with pytest.raises(DataChangedError, match="are missing"):
            other.loader(sources)


def changed(shard, change):
    tensors = from_bytes(shard.read_bytes())
    change(tensors)
    shard.write_bytes(to_bytes(tensors))


def swap(tensors, *names):
    for name in names:
        tensors[name][:2] = tensors[name][[1, 0]]


DAMAGE = {
    "zeroed": lambda tensors: tensors["style"][0, -1].zero_(),
    "swapped": lambda tensors: swap(tensors, "tokens", "tokens.crc"),
    "renamed": lambda tensors: swap(tensors, "keys"),
    "unchecked": lambda tensors: tensors.pop("final.crc"),
}


def damage(shard, kind):
    if kind == "cut short":
        shard.write_bytes(shard.read_bytes()[:-400])
    else:
        changed(shard, DAMAGE[kind])


@pytest.mark.parametrize("kind", [*DAMAGE, "cut short"])
def test_damaged_rows_are_computed_again_once_or_refused_without_their_images(
    cache, sources, tmp_path, kind
):
    before = loaded(cache(), sources)
    damage(*files(tmp_path), kind)
    (tmp_path / "site").rename(tmp_path / "away")
    with pytest.raises(DataChangedError, match=r"of images/000\.png are missing or damaged"):
        loaded(cache(), sources)
    assert_close(loaded(cache(tmp_path / "away"), sources), before, **EXACTLY)
    assert_close(loaded(cache(), sources), before, **EXACTLY)


def test_one_damaged_row_needs_no_image_but_its_own(cache, sources, tmp_path):
    before = loaded(cache(), sources)
    damage(*files(tmp_path), "zeroed")
    (tmp_path / "site" / sources[1].case.file).unlink()
    assert_close(loaded(cache(), sources), before, **EXACTLY)


def keep_as_older_releases_did(features, sources, *, checksum, without=()):
    frozen = loaded(features, sources)._asdict()
    shutil.rmtree(features.folder)
    for place, (_, digest, *_) in enumerate(sources):
        entry = Entry(features.folder, f"{features._key}/{digest[:2]}/{digest}.2d.safetensors")
        row = {k: v[place].half() for k, v in frozen.items() if k not in ("pixels", *without)}
        entry.save_tensors(row)
        if not checksum:
            entry.path.write_bytes(to_bytes(row))
    return entry.path


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_whose_images_are_gone_is_served_by_its_file_for_each(
    cache, sources, tmp_path, version
):
    old = {"image.version": version, "head.version": 1}
    before = loaded(cache(**old), sources)
    keep_as_older_releases_did(cache(**old), sources, checksum=version > 1, without=["summaries"])
    shutil.rmtree(tmp_path / "site")
    assert_close(loaded(cache(**old), sources), before, **EXACTLY)
    with pytest.raises(DataChangedError, match="missing or damaged"):
        loaded(cache(**old | {"head.version": 2}), sources)


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_file_without_a_checksum_must_be_of_an_old_run_and_look_sound(
    cache, sources, tmp_path, version
):
    old = {"image.version": version}
    last = keep_as_older_releases_did(cache(**old), sources, checksum=False)
    if version == 1:
        last.write_bytes(last.read_bytes()[:-400] + bytes(400))
    (tmp_path / "site" / sources[-1].case.file).unlink()
    with pytest.raises(DataChangedError, match=r"002\.png are missing or damaged"):
        loaded(cache(**old), sources)


def test_moving_older_files_into_shards_loses_none_to_the_limit(
    cache, sources, tmp_path, monkeypatch
):
    before = loaded(cache(), sources)
    keep_as_older_releases_did(cache(), sources, checksum=True)
    shutil.rmtree(tmp_path / "site")
    for file in (tmp_path / "cache").rglob("*.safetensors"):
        os.utime(file, (0, 0))
    monkeypatch.setenv("FEDSIM_CACHE_GB", "1e-9")
    for source in sources:
        cache().loader([source])
    assert_close(loaded(cache(), sources), before, **EXACTLY)
    assert not any((tmp_path / "cache").rglob("*.safetensors"))


def test_the_masks_that_the_last_release_kept_serve_a_run_whose_files_are_gone(cache, tmp_path):
    write_masked_site(tmp_path / "data" / "site", {"red": 1}, "2015", cases=6)
    values = {"image.size": SIDE, "image.version": 1, "task": "segmentation"}
    (spec,), settings = read_federation(tmp_path / "data").sites, resolve_settings(values)
    manifest, classes = admit_site(spec, settings).manifest, ["foreground"]
    case, masks = manifest.cases[0], manifest.masks

    def data():
        return Dataset(spec.path, manifest, cache(spec.path, **values), settings)

    before = next(data().cases([case], classes).batches(1))
    store = data()._dense(classes)
    row = store.loader([case], ["pixels", "mask", "geometry"], torch.device("cpu"))([0])
    key = masks.digests[case.file], {"names": masks.legend.names, "soft": False}, classes
    name = fingerprint(manifest.digests[case.file], preprocessing_fingerprint(settings), key)
    old = tmp_path / "cache" / "derived" / name[:2] / f"{name}.safetensors"
    write_atomically(old, to_bytes({field: rows[0] for field, rows in row.items()}))
    for folder in (spec.path, tmp_path / "cache" / store.recipe.name):
        shutil.rmtree(folder)
    assert_close(next(data().cases([case], classes).batches(1)), before, **EXACTLY)


def test_a_changed_file_is_never_cached_under_its_old_fingerprint(cache, sources, tmp_path):
    shutil.copy(tmp_path / "site/images/001.png", tmp_path / "site/images/000.png")
    cache().loader(sources[1:], among=lambda: sources)
    with pytest.raises(DataChangedError, match=r"000\.png"):
        cache().loader(sources)


def test_above_the_limit_the_longest_unused_features_go(cache, sources, tmp_path, monkeypatch):
    for source in sources[:2]:
        cache().loader([source])
    old, used = files(tmp_path)
    os.utime(old, (0, 100))
    os.utime(used, (0, 0))
    monkeypatch.setenv("FEDSIM_CACHE_GB", str(2.5 * old.stat().st_size / 1e9))
    cache().loader(sources[1:2])
    cache().loader(sources[2:])
    assert (old.exists(), used.exists(), len(files(tmp_path))) == (False, True, 2)


def test_the_features_in_use_stay_whatever_the_limit(cache, sources, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSIM_CACHE_GB", "1e-9")
    cache().loader(sources)
    shutil.rmtree(tmp_path / "site")
    assert len(loaded(cache(), sources).tokens) == 3


def test_a_shard_is_written_as_soon_as_it_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 8)
    own = shards.Shards(tmp_path)
    for number in range(5):
        own.add([f"{number:064}"], {"value": torch.tensor([[float(number)]])})
    keys = [f"{number:064}" for number in range(5)]
    assert (len(files(tmp_path)), shards.Shards(tmp_path).lacking(keys)) == (2, {keys[4]})


def test_resident_tables_stay_until_newer_ones_push_them_out():
    own, reads = resident.Resident(budget=8), []
    for name in "abacab":
        if own.get(name) is None and own.make_room(4):
            own.put(name, {"rows": torch.zeros(1)})
            reads.append(name)
    assert reads == ["a", "b", "c", "b"]
    assert not own.make_room(9)
    assert own.get("b")


def test_a_frozen_pass_that_runs_out_of_memory_goes_on_in_halves(
    cache, backbone, sources, tmp_path, monkeypatch
):
    before, encode = loaded(cache(), sources), backbone.encode
    shutil.rmtree(tmp_path / "cache")

    def cramped(images):
        if len(images) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return encode(images)

    monkeypatch.setattr(backbone, "encode", cramped)
    assert_close(loaded(cache(), sources), before, rtol=1e-3, atol=1e-4)


@pytest.fixture
def decodings(monkeypatch):
    counts, read = Counter(), opening.read_picture
    monkeypatch.setattr(
        opening, "read_picture", lambda path, kind: counts.update([path]) or read(path, kind)
    )
    return counts


def test_a_cold_run_decodes_each_image_once_and_the_next_run_none(simulate, federation, decodings):
    for seed in (0, 1):
        simulate(federation, {"train.epochs": 1}, seed=seed)
        assert decodings == Counter(federation.rglob("*.png"))


@pytest.mark.parametrize(("seconds", "twice"), [(0, 0), (10, 22)])
def test_a_slow_backbone_does_not_hold_up_the_check_and_the_features_are_the_same(
    cache, backbone, tmp_path, monkeypatch, decodings, seconds, twice
):
    write_site(tmp_path / "data" / "site", {"red": 75, "green": 75})
    (spec,), settings = read_federation(tmp_path / "data").sites, resolve_settings({})
    clock, encode = [1.0], backbone.encode
    monkeypatch.setattr(head_start, "monotonic", lambda: clock[0])
    monkeypatch.setattr(
        backbone, "encode", lambda x: clock.__setitem__(0, clock[0] + seconds) or encode(x)
    )
    manifest = admit_site(spec, settings, None, HeadStart(cache(spec.path))).manifest
    sources = [Source(case, manifest.digests[case.file], False) for case in manifest.cases]
    early = loaded(cache(spec.path), sources)
    assert decodings.total() == 150 + twice
    shutil.rmtree(tmp_path / "cache")
    assert_close(loaded(cache(spec.path), sources), early, **EXACTLY)
