"""`fedsim deploy compose`: each container sees its site's files, and no others."""

import csv
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from server.deploy.setup import mounts
from server.embedded import reach_of
from sites.cases.reading import case_fingerprint
from sites.catalogue.federation import read_federation
from sites.catalogue.spec import SiteSpec
from sites.catalogue.survey import survey
from tests.helpers import write_masked_site, write_site, write_table
from tests.sites.imaging.builders import image, save, save_all, slices

needs_links = pytest.mark.skipif(os.name == "nt", reason="a link needs special rights there")


def contained(spec, binds, root):
    """A container's file system, made of copies in which a link stays a link."""
    for target, source in binds.items():
        (place := root / target[1:]).parent.mkdir(parents=True, exist_ok=True)
        assert not any(other.startswith(f"{target}/") for other in binds), "it is read-only"
        if Path(source).is_dir():
            shutil.copytree(source, place, symlinks=True)
        else:
            shutil.copy(source, place)
    inside = {
        key: root / spec[key][1:] for key in ("path", "table") if spec.get(key, " ")[0] == "/"
    }
    seen = {path for path in root.rglob("*") if not path.is_dir()}
    assert all(path.resolve().is_relative_to(root) for path in seen)
    return SimpleNamespace(spec=SiteSpec(**spec | inside), seen=seen, binds=binds)


def reading(spec, task):
    listing = survey(spec, task)
    assert (listing.problems, listing.missing) == ([], set())
    return {case: case_fingerprint(spec.path, case) for case in listing.cases}


@pytest.fixture
def compose(command, tmp_path):
    """Each site's container, which must read just what the site reads outside it."""

    def run(data, *flags, task="classification"):
        done = command("deploy", "compose", data, "--set", f"task={task}", *flags)
        assert done.code == 0, done.err
        project, made = tmp_path / "fedsim-compose", {}
        plan = json.loads((project / "plan.json").read_bytes())
        services = yaml.safe_load((project / "compose.yaml").read_bytes())["services"]
        assert not [*project.rglob("*.png"), *project.rglob("*.csv"), *project.rglob("IM*")]
        for site in read_federation(Path(data)).sites:
            own = [v for v in services[f"hospital-{site.name}"]["volumes"] if isinstance(v, dict)]
            assert all(volume["read_only"] for volume in own)
            binds = {volume["target"]: volume["source"] for volume in own}
            made[site.name] = contained(
                plan["specs"][site.name], binds, tmp_path / "in" / site.name
            )
            made[site.name].cases = reading(site, task)
            made[site.name].said = done.err
            assert reading(made[site.name].spec, task) == made[site.name].cases
        return made

    return run


@pytest.fixture
def dealt(command, tmp_path):
    """Two sites whose images lie mixed in one folder."""
    write_site(tmp_path / "download" / "north", {"red": 24, "green": 24})
    assert command("import", "site", "download/north", "fed", "--deal", 2).code == 0
    return "fed"


def test_sites_that_share_a_folder_see_only_their_own_images(compose, dealt):
    for site in compose(dealt).values():
        own = {Path(case.file).name for case in site.cases}
        assert len(own) == 24
        assert sorted(path.name for path in site.seen) == sorted([*own, "labels.csv"])
        assert "not its own" not in site.said


def test_masks_come_along(compose, command, tmp_path):
    write_masked_site(tmp_path / "download", {"red": 255}, cases=40)
    assert command("import", "site", "download", "fed", "--deal", 2).code == 0
    for site in compose("fed", task="segmentation").values():
        own = {Path(name).name for case in site.cases for name in (case.file, case.mask)}
        assert sorted(path.name for path in site.seen) == sorted([*own, "labels.csv"])


def test_a_folder_with_nothing_else_in_it_is_one_mount(compose, federation, tmp_path):
    rows = write_site(tmp_path / "download", {"red": 10, "green": 10})
    (tmp_path / "download/images/.DS_Store").touch()
    elsewhere = [row | {"file": f"../../download/{row['file']}"} for row in rows]
    write_table(federation / "west" / "labels.csv", elsewhere)
    sites = compose(federation)
    assert {*sites["west"].binds.values()} == {
        str(tmp_path / "download/images"),
        str(federation / "west"),
    }
    assert sites["north"].binds == {"/data/north": str(federation / "north")}


def test_sites_cut_from_one_pacs_export_see_only_their_own_series(compose, command, tmp_path):
    rng, rows = np.random.default_rng(0), []
    for number in range(40):
        tags = {"AccessionNumber": f"A{number}", "SeriesInstanceUID": f"1.2.{number}"}
        pixels = rng.integers(0, 255, (16, 16), np.uint8)
        save(image(pixels, PatientID=f"p{number}", **tags), tmp_path / "export" / f"IM{number}")
        label, ward = ["ill", "well"][number // 20], f"w{number % 2}"
        rows.append({"accession": f"A{number}", "label": label, "ward": ward})
    write_table(tmp_path / "export" / "labels.csv", rows)
    assert command("import", "site", "export", "fed", "--by-column", "ward").code == 0
    for number, site in enumerate(compose("fed").values()):
        own = [f"IM{each}" for each in range(number, 40, 2)]
        assert sorted(path.name for path in site.seen) == sorted([*own, "labels.csv"])
        (table,) = (path for path in site.seen if path.suffix == ".csv")
        assert len([*csv.DictReader(table.read_text("utf-8").splitlines())]) == 20


def test_too_many_mounts_are_refused_unless_whole_folders_may_be_seen(
    compose, command, dealt, monkeypatch
):
    monkeypatch.setattr(mounts, "MOST_MOUNTS", 25)
    assert command("deploy", "compose", dealt, "--whole-folders", "--to", "fits").err == ""
    monkeypatch.setattr(mounts, "MOST_MOUNTS", 24)
    refused = command("deploy", "compose", dealt)
    assert refused.code == 2
    assert "would take 25 mounts" in refused.err
    assert "--whole-folders" in refused.err
    assert not Path("fedsim-compose").exists()
    for name, site in compose(dealt, "--whole-folders").items():
        assert (len(site.binds), len(site.seen)) == (2, 49)
        assert f"Site '{name}' can also read files that are not its own: 24." in site.said


def view(folder):
    site = SiteSpec(name="west", path=folder)
    spec = site.model_dump(mode="json", exclude_defaults=True)
    return site, mounts.view_of(
        spec, reach_of([site], "classification")["west"], whole_folders=False
    )


def same_inside(folder, tmp_path):
    site, seen = view(folder)
    inside = contained(seen.spec, seen.mounts, tmp_path / "in")
    assert reading(inside.spec, "classification") == reading(site, "classification")
    return inside


def test_a_series_and_a_header_bring_their_further_files(tmp_path):
    store = tmp_path / "store"
    save_all(slices(), store / "series")
    for name in ("ours", "theirs"):
        (store / f"{name}.raw").write_bytes(bytes(8))
        (store / f"{name}.mhd").write_text(
            "ObjectType = Image\nNDims = 3\nDimSize = 2 2 2\nElementType = MET_UCHAR\n"
            f"ElementDataFile = {name}.raw\n"
        )
    rows = [{"file": f"../store/{name}", "label": "ill"} for name in ("series", "ours.mhd")]
    write_table(tmp_path / "west" / "labels.csv", rows)
    sources = same_inside(tmp_path / "west", tmp_path).binds.values()
    assert sorted(path.name for path in sources) == ["ours.mhd", "ours.raw", "series", "west"]


@needs_links
@pytest.mark.parametrize("place", ["../store", "{}/store", "{}/west/kept", "kept"])
def test_images_behind_a_link_are_found(tmp_path, place):
    write_site(site := tmp_path / "west", {"red": 3})
    (site / "images").rename(site / (place := place.format(tmp_path)))
    (site / "images").symlink_to(place)
    assert len(same_inside(site, tmp_path).binds) == (1 if place == "kept" else 2)


@pytest.mark.skipif(os.name == "nt", reason="a full path there begins with a drive")
def test_a_full_path_is_the_same_in_the_container_unless_that_is_taken(tmp_path, monkeypatch):
    first, *_ = write_site(tmp_path / "store", {"red": 2})
    file = tmp_path / "store" / first["file"]
    write_table(tmp_path / "west" / "labels.csv", [first | {"file": file}])
    assert view(tmp_path / "west")[1].mounts == {"/mirror/west": tmp_path / "west", str(file): file}
    monkeypatch.setattr(mounts, "_TAKEN", {tmp_path.parts[1]})
    with pytest.raises(mounts.InputError, match="Write the path from the site's folder"):
        view(tmp_path / "west")
