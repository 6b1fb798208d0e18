"""Volumes that are cropped to outlines in each format, from their import to a model's answers."""

import nibabel
import nrrd
import numpy as np
import pytest

import fedsim
from fedsim.errors import InputError
from fedsim.settings.sections import ImageSettings
from sites.cases.reading import read_case, region_fingerprint
from sites.catalogue.federation import read_federation
from sites.catalogue.survey import survey
from tests.helpers import write_table
from tests.server.deploy.test_mounts import compose  # noqa: F401
from tests.server.runs.clinic import cases_of, reported
from tests.server.runs.test_resume import stop_at_commit
from tests.sites.cases.test_segments import LIVER, STUDY, boxes, rtstruct, seg_of, slicer
from tests.sites.imaging import builders
from tests.sites.studies.test_runs import feature_keys

pytestmark = pytest.mark.slow

KINDS = ("seg.dcm", "rt.dcm", "seg.nrrd", "nhdr")
SETTINGS = {"region.by": "mask", "by_case": True, "train.epochs": 1, "min_class_size": 1}
SETTINGS |= {"volume.size": [16, 16, 8], "volume.patch": [4, 4, 2], "image.modality": "MR"}


def outline(folder, name, kind, inside, sources):
    """All masks lie in one folder. Those that name their segments also outline the body."""
    mask, both = folder / "masks" / f"{name}.{kind}", {"GTV": inside, "Body": np.ones_like(inside)}
    mask.parent.mkdir(exist_ok=True)
    if kind == "seg.dcm":
        builders.save(seg_of(sources, both), mask)
    elif kind == "rt.dcm":
        builders.save(rtstruct({name: boxes(sources, own) for name, own in both.items()}), mask)
    elif kind == "seg.nrrd":
        named = [{"Name": name, "Layer": at, "LabelValue": 1} for at, name in enumerate(both)]
        slicer(mask, [*both.values()], named)
    else:
        header = {"space": "right-anterior-superior", "space directions": np.diag([1.0, 2, 3])}
        nrrd.write(str(mask), inside.astype("u1"), header | {"space origin": [0, 0, 0]})
    return f"masks/{mask.name}"


@pytest.fixture
def imported(tmp_path, command):
    """Each case has a DICOM series and a NIfTI volume. Returns what drew each mask, by its name."""
    folder, rng, rows, drawn = tmp_path / "download/north", np.random.default_rng(0), [], {}
    folder.mkdir(parents=True)
    for case, series in np.ndindex(20, 2):
        name, kind, sources = f"n{case}s{series}", KINDS[2 * series + case // 2 % 2], None
        voxels = (rng.integers(0, 90, LIVER.shape) + 150 * LIVER * (case % 2)).astype("u2")
        if series:
            nibabel.save(nibabel.Nifti1Image(voxels, np.diag([1, 2, 3, 1])), folder / f"{name}.nii")
        else:
            own = {"SeriesInstanceUID": f"1.2.9.{case + 1}", "PatientID": f"p{case}"}
            builders.save_all(sources := builders.slices(voxels, **STUDY | own), folder / name)
        mask, drawn[name] = outline(folder, name, kind, LIVER, sources), (kind, sources)
        row = {"file": name + ".nii" * series, "mask": mask, "label": "ab"[case % 2]}
        rows.append(row | {"patient_id": f"p{case}", "case_id": f"c{case}"})
    write_table(folder / "labels.csv", rows)
    (folder.parent / "federation.toml").write_text('[structures]\ntumour = ["GTV", 1]\n')
    assert command("import", "site", folder, "fed", "--deal", 2).code == 0
    return drawn


def test_a_container_finds_the_same_regions(imported, compose, tmp_path):  # noqa: F811
    image = ImageSettings(modality="MR")
    flags = "--set", "region.by=mask", "--set", "by_case=true", "--set", "image.modality=MR"
    inside = compose("fed", *flags)
    expected = tuple((own.min(), own.max() + 1) for own in np.nonzero(LIVER))
    for outer in read_federation(tmp_path / "fed").sites:
        spec = inside[outer.name].spec
        cases = survey(spec, region="mask", by_case=True).cases
        assert {read_case(spec.path, case, image).region for case in cases} == {expected}
        for case in cases:
            assert region_fingerprint(spec.path, case) == region_fingerprint(outer.path, case)
        own = {case.mask.split("/")[-1].split(".")[0] for case in cases}
        masks = (path for path in inside[outer.name].seen if path.parent.name == "masks")
        assert {path.name.split(".")[0] for path in masks} == own


def test_a_redrawn_outline_stops_a_resume_and_makes_an_update(
    imported, simulate, command, tmp_path
):
    first, cache = simulate(tmp_path / "fed", SETTINGS), tmp_path / "cache"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        stop_at_commit(patch, 3)
        simulate(tmp_path / "fed", SETTINGS)
    before, cases = feature_keys(cache), cases_of(cache, first["run"], "part-2")
    names = [case.mask.split("/")[-1].split(".")[0] for case in cases if case.split == "train"]
    chosen = {imported[name][0]: name for name in names}
    assert len(chosen) == len(KINDS)
    for kind, name in chosen.items():
        moved = np.roll(LIVER, 1, 0)
        outline(tmp_path / "download/north", name, kind, moved, imported[name][1])
    with pytest.raises(InputError, match="mask, case or patient") as refusal:
        simulate(tmp_path / "fed", SETTINGS, resume=True)
    for name in chosen.values():
        refusal.match(name)
    reported(command("update", first["run"], "--json", "--device", "cpu"))
    assert len(feature_keys(cache) - before) == len(KINDS)

    assert command("export", "--to", "model").code == 0
    rows = fedsim.load_model(tmp_path / "model", device="cpu").predict(tmp_path / "download/north")
    assert [(len(row["files"]), row["error"]) for row in rows] == [(2, None)] * 20
