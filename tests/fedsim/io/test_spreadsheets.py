import csv

import pytest

from fedsim.io.spreadsheets import to_csv


@pytest.mark.parametrize("name", ["=1+1", "+41", "-ve", "@home", " =1", "\t=1"])
def test_text_is_never_a_formula(name):
    assert list(csv.reader(to_csv([name], [[name]]).splitlines())) == [[f"'{name}"]] * 2


def test_numbers_and_ordinary_text_are_unchanged():
    text = to_csv(["a", "b", "c"], [['St "Anna"; =Zürich', -1.5, None]])
    assert text.splitlines()[1] == '"St ""Anna""; =Zürich",-1.5,""'
