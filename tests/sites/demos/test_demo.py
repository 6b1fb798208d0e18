from collections import Counter
from datetime import date

import nibabel
import numpy as np
import pytest

from fedsim.fingerprints import file_fingerprint
from sites.catalogue.federation import read_federation
from sites.catalogue.survey import list_cases
from sites.demos import centres, hospitals
from sites.demos.writing import write_capture
from sites.imaging import read_scan


@pytest.mark.slow
def test_the_demo_has_seven_hospitals_whose_classes_grow(simulate, command, monkeypatch):
    report = simulate(None, {"train.epochs": 1, "train.batch_size": 256})
    sites = [report["sites"][name] for name in report["order"]]
    assert report["synthetic"]
    assert len(sites) == 7
    years = [int(site["joined"][:4]) for site in sites]
    assert years == sorted(years)
    assert years[-1] - years[0] == 10
    assert [len(stage["new_classes"]) for stage in report["stages"]] == [3, 0, 1, 0, 0, 1, 0]
    assert max(site["cases"] for site in sites) >= 10 * min(site["cases"] for site in sites)
    assert all(site["patients"] < site["cases"] for site in sites)
    monkeypatch.setenv("COLUMNS", "80")
    lines = (command("report").out + command("runs").out).splitlines()
    assert max(len(line) for line in lines if "dashboard" not in line) <= 80


def test_the_same_seed_gives_the_same_files(tmp_path):
    def write(name, seed):
        hospitals.write_hospitals(tmp_path / name, seed, hospitals=hospitals.HOSPITALS[3:4])
        return Counter(file_fingerprint(p) for p in (tmp_path / name).rglob("*") if p.is_file())

    assert write("a", 0) == write("b", 0) != write("c", 1)


@pytest.mark.parametrize("photometric", ["RGB", "MONOCHROME1", "MONOCHROME2"])
def test_a_dicom_hospital_shows_the_picture_that_was_drawn(tmp_path, photometric):
    picture = np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8)
    write_capture(tmp_path / "1.dcm", picture, photometric, "p1", date(2020, 1, 1))
    scan = read_scan(tmp_path / "1.dcm")
    black, white = scan.display_range
    expected = picture if photometric == "RGB" else picture.mean(-1, keepdims=True)
    np.testing.assert_allclose(
        (scan.pixels[0] - black) / (white - black), expected / 255, atol=1e-3
    )


def test_the_centres_have_the_sizes_of_cyst_x():
    sizes = [119 + 31, 106 + 28, 147 + 39, 12 + 4, 19 + 5, 60 + 14, 62 + 16]
    assert [sum(centre.volumes) for centre in centres.CENTRES] == sizes


def test_a_centres_volumes_are_stored_in_its_own_orientation(tmp_path, monkeypatch):
    centre = centres.CENTRES[4]
    monkeypatch.setattr(centres, "CENTRES", [centre])
    centres.write_centres(tmp_path)
    site = read_federation(tmp_path).sites[0]
    cases = list_cases(site)
    assert Counter(case.label for case in cases) == {"no risk": 5, "low risk": 10, "high risk": 9}
    path = site.path / cases[0].file
    assert nibabel.aff2axcodes(nibabel.load(path).affine) == tuple(centre.axes)
    assert read_scan(path).spacing == pytest.approx(centre.spacing)
