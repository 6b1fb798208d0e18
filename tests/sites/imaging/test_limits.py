"""Decoding stays within the memory that there is, and never blames a file for its lack."""

import sys
import threading
import time
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from fedsim.errors import InputError
from sites.imaging import limits as memory
from sites.imaging import read_scan
from sites.imaging.guard import reading
from sites.imaging.limits import decode_each
from tests.helpers import start_python

MB = 10**6


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """72 MB as float32."""
    path = tmp_path_factory.mktemp("large") / "large.jpg"
    Image.linear_gradient("L").resize((3000, 2000)).convert("RGB").save(path)
    return path


@pytest.fixture(params=["", "memory"], ids=["cgroup v2", "cgroup v1"])
def limit_to(request, tmp_path, monkeypatch):
    """A job's limit on the group above this process's own, with 300 MB used, 200 by the cache."""
    controller = request.param
    names = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
    limit, used, prefix = names if controller else ("memory.max", "memory.current", "")
    (job := tmp_path / controller / "job").mkdir(parents=True)
    (job / used).write_text(f"{300 * MB}\n")
    (job / "memory.stat").write_text(f"anon {100 * MB}\n{prefix}inactive_file {200 * MB}\n")
    (tmp_path / "own").write_text(f"7:cpu:/\n4:{controller}:/job/step\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    return lambda size: (job / limit).write_text(f"{size}\n")


def test_large_pictures_are_held_one_at_a_time(large, limit_to):
    limit_to(400 * MB)
    held = []

    def work(path):
        held.append(read_scan(path))
        time.sleep(0.1)
        count = len(held)
        held.pop()
        return count

    assert list(decode_each([large] * 4, work)) == [1] * 4


def test_small_pictures_are_decoded_side_by_side(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "usable_cores", lambda: 4)
    Image.new("L", (9, 9)).save(tmp_path / "a.png")
    together = threading.Barrier(4, timeout=20)
    places = decode_each([tmp_path / "a.png"] * 4, lambda p: read_scan(p) and together.wait())
    assert sorted(places) == [0, 1, 2, 3]


def test_decoding_goes_on_while_the_caller_works_but_only_so_far_ahead(monkeypatch):
    monkeypatch.setattr(memory, "usable_cores", lambda: 1)
    begun, last = [], threading.Event()

    def work(number):
        begun.append(number)
        if number == 5:
            last.set()
        return number

    results = decode_each(range(1000), work, ahead=5)
    assert next(results) == 0
    assert last.wait(20)
    results.close()
    assert begun == [0, 1, 2, 3, 4, 5]


def test_a_picture_that_cannot_fit_stops_the_work_and_is_no_bad_file(large, limit_to):
    limit_to(200 * MB)
    with pytest.raises(MemoryError, match=r"large\.jpg.*0\.14 GB, and 0\.10 GB is free") as stop:
        list(decode_each([large], read_scan))
    assert not isinstance(stop.value, InputError)


@pytest.mark.parametrize(
    "failure", [MemoryError(), OSError("out of memory when reading"), ValueError("std::bad_alloc")]
)
def test_work_that_runs_out_of_memory_is_done_again_alone(tmp_path, failure):
    def work(number):
        with reading(tmp_path):
            if number == 2 and threading.current_thread() is not threading.main_thread():
                raise failure
        return number

    assert list(decode_each(range(5), work)) == [0, 1, 2, 3, 4]


def test_reading_a_picture_makes_no_second_copy(large):
    tracemalloc.start()
    try:
        pixels = read_scan(large).pixels
        assert tracemalloc.get_traced_memory()[1] < 1.15 * pixels.nbytes
    finally:
        tracemalloc.stop()
    with Image.open(large) as picture:
        assert np.array_equal(pixels[0], picture)


UNDER_ULIMIT = """
import resource, sys, psutil
from sites.imaging import read_scan
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 50 * 10**6, -1))
try:
    read_scan(sys.argv[1])
except MemoryError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces this limit.")
def test_ulimit_counts(large):
    printed, _ = start_python("-c", UNDER_ULIMIT, large).communicate(timeout=120)
    assert "it takes about 0.14 GB, and 0.05 GB is free" in printed
