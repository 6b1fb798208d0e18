"""A workbook's cell is read as its user sees it, or refused."""

import zipfile
from datetime import date

import pytest
from openpyxl.styles import Font

from fedsim.errors import InputError
from sites.catalogue.survey import list_cases
from sites.catalogue.tables.number_formats import shown
from tests.sites.catalogue.test_tables import site, workbook


@pytest.fixture
def sheet():
    rows = [["file", "label", "patient", "note"], ["a", "x", 1], ["b", "y", 2], ["c", "x", 3]]
    return workbook(rows).worksheets[0]


def read(sheet, folder, *swaps):
    """`swaps` change the sheet's XML to what other programs write."""
    sheet.parent.save(folder / ".book")
    with (
        zipfile.ZipFile(folder / ".book") as old,
        zipfile.ZipFile(folder / "labels.xlsx", "w") as new,
    ):
        for name in old.namelist():
            content = old.read(name).replace(b"<v />", b"<v></v>").replace(b"<v/>", b"<v></v>")
            for swap in swaps:
                content = content.replace(*swap)
            new.writestr(name, content)
    return [(case.label, case.patient_id) for case in list_cases(site(folder, None))]


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (7, "000", "007"),
        (1234, "000", "1234"),
        (7, '"P"000', "P007"),
        (7, "\\P\\-0", "P-7"),
        (12345, "00-0000", "01-2345"),
        (0.25, "0%", "25%"),
        (0.125, "0.0%", "12.5%"),
        (2.5, "0", "3"),
        (0.5, "0.00", "0.50"),
        (1234567, "#,##0_);[Red](#,##0)", "1234567"),
        (-3, "0", "-3"),
        (0, '"malignant";;"benign"', "benign"),
        (1, '"malignant";;"benign"', "malignant"),
        (0.1 + 0.2, "General", "0.3"),
        (100.0, "General", "100"),
        (2, '"grade "General', "grade 2"),
        (7, "@", "7"),
        ("a", '"P"@', "Pa"),
        (0.5, "# ?/?", None),
        (1, '[=1]"a";"b"', None),
    ],
)
def test_a_value_is_shown_in_its_format(value, number_format, text):
    assert shown(value, number_format) == text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.cell(3, 2, '=IF(C3>1,"y","x")'), "line 3: .*'label' is a formula without"),
        (lambda s: s.cell(3, 3, "=C2+1"), "'patient' is a formula without"),
        (lambda s: s.cell(3, 2, date(2024, 4, 3)), "'label' is a date"),
        (lambda s: s.cell(3, 3, 12345678901234567), "rounded an id"),
        (lambda s: setattr(s["C3"], "number_format", "# ?/?"), "has the format"),
        (lambda s: setattr(s["A3"], "font", Font(strike=True)), "struck out"),
        (lambda s: setattr(s.row_dimensions[3], "hidden", True), r"filtered out \(line 3\)"),
        (lambda s: setattr(s.column_dimensions["B"], "hidden", True), "hidden column"),
    ],
)
def test_what_cannot_be_read_as_seen_is_refused(sheet, tmp_path, change, message):
    change(sheet)
    with pytest.raises(InputError, match=message):
        read(sheet, tmp_path)


def test_a_formula_is_its_saved_result(sheet, tmp_path):
    sheet["C3"], sheet["D3"] = "=C2+8", "=1/0"
    assert read(sheet, tmp_path, (b"8</f><v></v>", b"8</f><v>9</v>"))[1] == ("y", "9")
    with pytest.raises(InputError, match="formula without"):
        read(sheet, tmp_path, (b"8</f><v></v>", b"8</f><v>0</v>"))


def test_a_formula_may_give_empty_text(sheet, tmp_path):
    sheet["B3"] = '=""'
    assert read(sheet, tmp_path, (b'r="B3"', b'r="B3" t="str"')) == [("x", "1"), ("x", "3")]


def test_merged_cells_errors_and_a_hidden_column_of_ids(sheet, tmp_path):
    sheet.merge_cells("C2:C3")
    sheet.column_dimensions["C"].hidden = True
    sheet["B4"] = "#NUM!"
    assert read(sheet, tmp_path) == [("x", "1"), ("y", "1")]
