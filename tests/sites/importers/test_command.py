import subprocess
import sys
from pathlib import Path

import pytest

from fedsim.errors import InputError
from sites.catalogue.survey import list_cases
from sites.importers import writing
from sites.importers.writing import folder_names
from tests.sites.importers.layouts import small_bus_bra, touch, write

ROWS = [("bus_1", "1", "benign", "One", "cyst"), ("bus_2", "2", "malignant", "Two", "")]


def listing(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def test_only_tables_are_written_and_they_point_at_the_originals(source, imported, tmp_path):
    small_bus_bra(source / "zip/BUSBRA", *ROWS)
    before = listing(source)
    (tmp_path / "federation").mkdir()
    result = imported("BUS_BRA")
    assert listing(source) == before
    assert listing(result.dest) == [
        "One",
        "One/labels.csv",
        "Two",
        "Two/labels.csv",
        "federation.toml",
    ]
    [case] = list_cases(result.specs["One"])
    assert (result.specs["One"].path / case.file).samefile(source / "zip/BUSBRA/Images/bus_1.png")
    for text in (result.out, (result.dest / "federation.toml").read_text()):
        assert "convention, not a chronology" in text


@pytest.mark.parametrize(
    ("dataset", "wanted"),
    [
        ("cyst-x", "IPMN_labels_t1_total.csv"),
        ("skin", "HAM10000_metadata.csv"),
        ("fetal-planes", "FETAL_PLANES_DB_data.csv"),
        ("fpus23", "annotations.xml"),
        ("busi", "Dataset_BUSI_with_GT"),
        ("bus-bra", "bus_data.csv"),
        ("bus-uclm", "INFO.csv"),
        ("acdc", "Info.cfg"),
        ("mm-whs", "ct_train_1001_image.nii.gz"),
        ("office-home", "Clipart"),
    ],
)
def test_a_wrong_source_is_told_what_was_looked_for(source, imported, tmp_path, dataset, wanted):
    touch(source, ["holiday/beach.png", "data.zip"])
    with pytest.raises(InputError, match=f"{wanted}.*Unpack data.zip"):
        imported(dataset)
    assert not (tmp_path / "federation").exists()


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ("bus-bar", {}, "Did you mean 'bus-bra'"),
        ("bus-bra", {"variant": "t1"}, "--variant is for"),
        ("cyst-x", {"variant": "flair"}, "t1, t2"),
        ("bus-bra", {"by_column": "Side"}, "fedsim import site"),
        ("bus-bra", {"folder": Path("absent")}, "is not a folder"),
        ("bus-bra", {"dest": "downloads/out"}, "only ever read"),
        ("bus-bra", {"dest": "."}, "not an empty folder"),
    ],
)
def test_bad_arguments_are_refused(source, imported, dataset, options, message):
    small_bus_bra(source, *ROWS)
    with pytest.raises(InputError, match=message):
        imported(dataset, **options)


def test_a_table_without_its_images_or_columns_is_refused(source, imported):
    write(source / "bus_data.csv", "ID,Case,Pathology,Device", "bus_1,1,benign,One")
    with pytest.raises(InputError, match=r"images of BUS-BRA \(bus_1\)"):
        imported("bus-bra")
    write(source / "bus_data.csv", "ID,Case,Pathology", "bus_1,1,benign")
    with pytest.raises(InputError, match="device"):
        imported("bus-bra")


def test_missing_images_and_repeated_rows_are_counted(source, imported):
    small_bus_bra(source, *ROWS, ROWS[0])
    (source / "Images/bus_2.png").unlink()
    result = imported("bus-bra")
    assert result.sizes == [("One", 1)]
    assert "Images not found: 1 (bus_2)" in result.out
    assert "Left out 1 row naming an image that is listed already" in result.out


def test_of_two_copies_the_table_and_its_own_images_are_read(source, imported):
    small_bus_bra(source / "a/copy", *ROWS)
    small_bus_bra(source / "b", *ROWS)
    (source / "b/deep/down").mkdir(parents=True)
    (source / "b/Images").rename(source / "b/deep/down/Images")
    result = imported("bus-bra")
    assert all(row["file"].startswith("../../downloads/b/") for row in result.everything)
    assert "namesake" in result.out


@pytest.mark.parametrize("exists", [False, True])
def test_an_interrupted_import_leaves_nothing(source, imported, tmp_path, monkeypatch, exists):
    def interrupt(*_):
        raise KeyboardInterrupt

    small_bus_bra(source, *ROWS)
    if exists:
        (tmp_path / "federation").mkdir()
    before = listing(tmp_path)
    monkeypatch.setattr(writing.tomli_w, "dumps", interrupt)
    with pytest.raises(KeyboardInterrupt):
        imported("bus-bra")
    assert listing(tmp_path) == before


def test_formulas_are_disarmed_and_read_back_unchanged(source, imported):
    small_bus_bra(source, ("bus_1", "@1", "+ve", "One", "=1+1"), ("bus_2", "-7", "x", "One", "-3"))
    result = imported("bus-bra")
    first, second = result.everything
    assert not any(cell.startswith(tuple("=+-@")) for cell in first.values())
    assert second["histology"] == "-3"
    cases = list_cases(result.specs["One"])
    assert (cases[0].patient_id, cases[0].label) == ("@1", "+ve")


def test_site_names_are_safe_and_distinct_on_windows():
    names = ["../up", "a:b*?", "A/B", "CON", "nul.txt", "..", "end. ", "Zürich", "federation.toml"]
    assert list(folder_names([*names, "x" * 300]).values()) == [
        *["up", "a-b", "A-B-2", "site-CON", "site-nul.txt", "site", "end", "Zürich"],
        *["federation.toml-2", "x" * 60],
    ]


def test_the_command_loads_nothing_heavy():
    code = (
        "import sys, fedsim.cli.commands.data;"
        "sys.exit(bool({'numpy', 'pandas', 'pydantic', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
