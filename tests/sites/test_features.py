import shutil

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fedsim.config import ImageSettings
from fedsim.fingerprints import file_fingerprint
from sites.errors import DataChangedError
from sites.features import FeatureCache
from sites.imaging import Scan, read_scan
from sites.preprocessing import preprocess
from tests.helpers import SIDE, write_site

IMAGE = ImageSettings(size=SIDE)


@pytest.fixture
def sources(tmp_path):
    write_site(tmp_path / "site", {"red": 3})
    return [(path, file_fingerprint(path)) for path in sorted(tmp_path.glob("site/images/*"))]


def test_cached_features_are_the_backbones_and_need_no_image(backbone, sources, tmp_path):
    fresh = backbone.encode(torch.stack([preprocess(read_scan(p), IMAGE) for p, _ in sources]))
    FeatureCache(tmp_path / "cache", backbone, IMAGE).fill(sources)
    shutil.rmtree(tmp_path / "site")
    cached = FeatureCache(tmp_path / "cache", backbone, IMAGE).load(sources)
    assert_close(cached, fresh, rtol=1e-3, atol=1e-4)


def test_other_weights_or_preprocessing_miss_the_cache(backbone, sources, tmp_path):
    FeatureCache(tmp_path, backbone, IMAGE).fill(sources)
    digest = sources[0][1]
    assert FeatureCache(tmp_path, backbone, IMAGE).holds(digest)
    assert not FeatureCache(tmp_path, backbone, ImageSettings(size=SIDE, fit="crop")).holds(digest)
    backbone.fingerprint = "other weights"
    assert not FeatureCache(tmp_path, backbone, IMAGE).holds(digest)


def test_a_damaged_entry_is_computed_again(backbone, sources, tmp_path):
    cache = FeatureCache(tmp_path / "cache", backbone, IMAGE)
    before = cache.load(sources)
    next((tmp_path / "cache").rglob("*.safetensors")).write_bytes(b"")
    assert_close(cache.load(sources), before, rtol=0, atol=0)


def test_a_changed_file_is_never_cached_under_its_old_fingerprint(backbone, sources, tmp_path):
    shutil.copy(sources[1][0], sources[0][0])
    with pytest.raises(DataChangedError, match=r"000\.png"):
        FeatureCache(tmp_path, backbone, IMAGE).fill(sources)


@pytest.mark.parametrize(("fit", "white"), [("stretch", 0.5), ("crop", 1.0), ("pad", 0.25)])
def test_ways_to_make_an_image_square(fit, white):
    pixels = np.zeros((1, 16, 32, 1), np.float32)
    pixels[:, :, 8:24] = 255
    image = preprocess(Scan(pixels=pixels, display_range=(0, 255)), ImageSettings(size=32, fit=fit))
    assert image.shape == (3, 32, 32)
    assert float(image.mean()) == pytest.approx(white, abs=0.01)
