"""Files pass through the model together, and each gets the answer that it would get alone."""

import time

import numpy as np
import pytest
import torch
from PIL import Image

from fedsim.cores import usable_cores
from fedsim.errors import InputError
from sites.catalogue.case import Case
from sites.imaging import Scan
from sites.inference import batches
from sites.inference.batches import answer_each
from sites.inference.inputs import Input
from sites.inference.predict.rows import predicted_rows
from sites.inference.trained import TrainedModel
from tests.sites.inference.test_loops import write_loop


def opened(made):
    model = TrainedModel.open(made.model, None, "cpu")
    model.batch_size = 4
    return model


@pytest.fixture
def model(classifier):
    return opened(classifier)


@pytest.fixture
def files(classifier):
    return [classifier.data / f"{s}/images/{i:03}.png" for i in range(5) for s in ("north", "east")]


def rows_of(model, files, masks=None):
    return list(predicted_rows(model, [Input(Case(str(f), "")) for f in files], masks, None))


def assert_alike(rows, expected):
    for row, other in zip(rows, expected, strict=True):
        close = {
            key: pytest.approx(other[key], abs=2e-3) for key in ("probabilities", "site_weights")
        }
        assert row == other | close


def watch(model, monkeypatch, meddle=lambda pixels: pixels):
    """The sizes of the batches that reach the backbone."""
    sizes, predict = [], model.predict

    def watched(pixels):
        sizes.append(len(pixels))
        return predict(meddle(pixels))

    monkeypatch.setattr(model, "predict", watched)
    return sizes


def test_pictures_loops_and_bad_files_share_batches_and_keep_their_order(
    model, files, tmp_path, monkeypatch
):
    write_loop(tmp_path / "loop.dcm", files[:6])
    mixed = [files[0], tmp_path / "absent.png", tmp_path / "loop.dcm", *files[1:6]]
    alone = [rows_of(model, [file])[0] for file in mixed]
    sizes = watch(model, monkeypatch)
    assert_alike(rows_of(model, mixed), alone)
    assert sizes == [4, 3, 4, 1]
    assert [row["frames"] for row in alone[1:4]] == [None, 6, None]


def test_a_batch_is_halved_when_the_memory_runs_out(model, files, monkeypatch):
    def scarce(pixels):
        if len(pixels) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return pixels

    expected, sizes = rows_of(model, files[:4]), watch(model, monkeypatch, scarce)
    assert_alike(rows_of(model, files[:4]), expected)
    assert sizes == [4, 2, 2]


@pytest.mark.parametrize("words", ["not finite", "not enough memory"])
def test_an_image_that_fails_in_the_model_spoils_no_other(model, files, monkeypatch, words):
    expected, cursed = rows_of(model, files[:4]), model.prepare(model.read(Case(str(files[1]), "")))

    def spoil(pixels):
        hit = (pixels == cursed.views[0]).flatten(1).all(1)
        if hit.any() and "memory" in words:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return pixels.masked_fill(hit[:, None, None, None], torch.nan)

    watch(model, monkeypatch, spoil)
    rows = rows_of(model, files[:4])
    assert words in rows.pop(1)["error"]
    assert_alike(rows, expected[:1] + expected[2:])


def test_a_file_that_does_not_fit_is_read_once_more_before_it_is_given_up(model, files):
    refusals = {files[0]: 1, files[1]: 2}

    def read(file):
        if refusals.get(file):
            refusals[file] -= 1
            raise MemoryError
        return model.read(Case(str(file), ""))

    kinds = [type(each) for each in answer_each(model, files[:3], read)]
    assert kinds == [tuple, MemoryError, tuple]


def test_the_first_answer_comes_before_the_last_file_is_read_and_holds_no_pixels(model, files):
    scan, read = model.read(Case(str(files[0]), "")), []
    outcomes = answer_each(model, range(10_000), lambda number: read.append(number) or scan)
    light, _ = next(outcomes)
    outcomes.close()
    assert len(read) <= 3 * model.batch_size + usable_cores()
    assert (light.pixels.shape, set(light.pixels.strides)) == (scan.pixels.shape, {0})


def test_readers_stop_while_large_scans_wait(model, monkeypatch):
    pixels = np.random.default_rng(0).uniform(0, 255, (1, 16, 16, 3)).astype(np.float32)
    scan, read = Scan(pixels=pixels, display_range=(0, 255)), []
    monkeypatch.setattr(batches, "_MOST_BYTES", 1)
    model.batch_size = count = 8 * usable_cores()
    outcomes = answer_each(model, range(count), lambda number: read.append(number) or scan)
    first = next(outcomes)
    time.sleep(0.1)
    assert len(read) <= 2 * usable_cores() + 1
    assert [answer.label for _, answer in outcomes] == [first[1].label] * (count - 1)
    assert sorted(read) == list(range(count))


def test_an_error_keeps_no_pixels_alive(model):
    def read(_):
        raise InputError("unfit") from ValueError(np.zeros(10))

    (error,) = answer_each(model, [0], read)
    assert (str(error), error.__traceback__, error.__cause__) == ("unfit", None, None)


def test_masks_are_alike_in_a_batch_and_pass_alone_to_be_written(segmenter, tmp_path, monkeypatch):
    model, files = opened(segmenter), [segmenter.data / f"east/{i}.png" for i in (1, 2)]
    Image.open(files[0]).resize((50, 20)).save(tmp_path / "wide.png")
    files, sizes = [tmp_path / "wide.png", *files], watch(model, monkeypatch)
    together, written = rows_of(model, files), rows_of(model, files, tmp_path / "masks")
    assert sizes == [3, 1, 1, 1]
    assert any(written[0]["structures"].values())
    for row, other in zip(together, written, strict=True):
        assert row["structures"] == pytest.approx(other["structures"], abs=2)
