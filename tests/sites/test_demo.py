from collections import Counter

from fedsim.fingerprints import file_fingerprint
from sites.datasets import hospitals


def test_the_demo_has_seven_hospitals_whose_classes_grow(simulate):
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


def test_the_same_seed_gives_the_same_files(tmp_path, monkeypatch):
    monkeypatch.setattr(hospitals, "HOSPITALS", hospitals.HOSPITALS[3:4])

    def write(name, seed):
        hospitals.write_hospitals(tmp_path / name, seed)
        return Counter(file_fingerprint(p) for p in (tmp_path / name).rglob("*") if p.is_file())

    assert write("a", 0) == write("b", 0) != write("c", 1)
