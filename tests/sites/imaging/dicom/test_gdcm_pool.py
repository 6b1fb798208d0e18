"""Whatever GDCM does stays in a child process, and no child outlives its parent."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest
from pydicom import uid

from fedsim.errors import InputError
from sites.imaging import read_scan
from sites.imaging.dicom import gdcm_pool
from tests.helpers import ROOT, start_python
from tests.sites.imaging.builders import encapsulated, image, save
from tests.sites.imaging.dicom.test_dicom import lossless_jpeg

VALUES = [5, 900, 7, 4000]


def write(path, spoil=lambda stream: stream):
    stream = spoil(lossless_jpeg(np.array(VALUES), 16))
    return save(encapsulated(image(np.uint16([VALUES])), [stream], uid.JPEGLosslessSV1), path)


def values(path):
    try:
        return read_scan(path).pixels.ravel().tolist()
    except InputError as error:
        return str(error)


def test_a_crash_spoils_no_file_that_is_decoded_beside_it(tmp_path, capfd):
    good = write(tmp_path / "good.dcm")
    bad = write(tmp_path / "bad.dcm", lambda stream: stream[:2] + b"stray bytes" + stream[2:])
    environment = dict(os.environ)
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(values, [good, good, bad, *[good] * 20]))
    assert "bad.dcm is damaged or incomplete (the JPEG decoder failed: " in found.pop(2)
    assert found == [VALUES] * 22
    assert capfd.readouterr() == ("", "")
    assert dict(os.environ) == environment


def test_a_hang_is_an_error_of_its_file(tmp_path, monkeypatch):
    path = write(tmp_path / "a.dcm")
    with monkeypatch.context() as patch:
        patch.setattr(gdcm_pool, "_decode", lambda *_: time.sleep(600))
        patch.setattr(gdcm_pool, "_LONGEST_SECONDS", 0.2)
        assert "a.dcm is damaged or incomplete (the JPEG decoder hung" in values(path)
    assert values(path) == VALUES


@pytest.mark.skipif(sys.platform == "win32", reason="Windows kills nothing for memory.")
def test_a_decoder_that_the_system_kills_is_no_fault_of_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(gdcm_pool, "_decode", lambda *_: os.kill(os.getpid(), 9))
    with pytest.raises(MemoryError, match=r"not enough memory to read .*a\.dcm"):
        read_scan(write(tmp_path / "a.dcm"))


@pytest.mark.parametrize("long_ago", [False, True])
def test_a_decoder_that_ended_while_idle_is_replaced(tmp_path, monkeypatch, long_ago):
    path = write(tmp_path / "a.dcm")
    with monkeypatch.context() as patch:
        patch.setattr(gdcm_pool, "_decode", lambda *_: str(os.getpid()).encode())
        child = psutil.Process(int(gdcm_pool.decode_with_gdcm(b"", "", ())))
    child.terminate()
    if long_ago:
        assert ends([child])
    assert values(path) == VALUES


UNGUARDED = """
from sites.imaging import read_scan
print(read_scan("a.dcm").pixels.max(), flush=True)
input()
"""
IN_A_DAEMON = """
import multiprocessing
from sites.imaging import read_scan
if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=read_scan, args=["a.dcm"])
    worker.daemon = True
    worker.start()
    worker.join()
    print(worker.exitcode)
"""


def run(tmp_path, program):
    """In a folder whose modules would shadow those that a child needs."""
    write(tmp_path / "data" / "a.dcm")
    (tmp_path / "data" / "loky.py").write_text("print('imported from the data')")
    (tmp_path / "dl.py").touch()
    (script := tmp_path / "script.py").write_text(program)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return start_python(script, cwd=tmp_path / "data", env=environment, stdin=subprocess.PIPE)


def ends(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 60
    while any(map(runs, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(runs, processes))


@pytest.mark.parametrize("killed", [False, True])
def test_a_script_needs_no_guard_and_leaves_nothing_behind(tmp_path, killed):
    script = run(tmp_path, UNGUARDED)
    assert script.stdout.readline() == "4000.0\n"
    assert (children := psutil.Process(script.pid).children(recursive=True))
    if killed:
        script.kill()
    assert script.communicate("\n", timeout=120) == ("", "")
    assert ends(children)


def test_a_daemon_of_multiprocessing_decodes_and_ends(tmp_path):
    assert run(tmp_path, IN_A_DAEMON).communicate(timeout=120) == ("0\n", "")
