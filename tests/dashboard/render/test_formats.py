"""Blocks as HTML."""

from typing import get_args
from xml.etree import ElementTree

import pytest

from dashboard import blocks
from dashboard.render.formats import markup

NAME = '<b>St "Mary\'s"</b> {{ 1 + 1 }} & co'
CELLS = [NAME, blocks.Score(0.5, note=NAME), blocks.Count(1, NAME), blocks.Swatch(NAME, NAME)]
TIMES_NAMED = [
    (blocks.Byline([NAME]), 1),
    (blocks.Heading(NAME), 1),
    (blocks.Sentences([NAME]), 1),
    (blocks.Lead(NAME), 1),
    (blocks.Note(NAME), 1),
    (blocks.Notice("info", NAME), 1),
    (blocks.Command(NAME), 1),
    (blocks.Figures({NAME: NAME}), 2),
    (blocks.Table(NAME, [NAME] * 4, [CELLS]), 8),
    (blocks.Flow(*[blocks.Box(NAME, [NAME])] * 3, [blocks.Box(NAME)]), 7),
]


@pytest.mark.parametrize("kind", get_args(blocks.Written))
def test_a_name_stays_text_in_every_block(kind):
    ((block, times),) = (each for each in TIMES_NAMED if isinstance(each[0], kind))
    assert list(ElementTree.fromstring(markup(block)).itertext()).count(NAME) == times


def test_each_kind_of_cell_reads_as_its_number():
    cells = [None, 1234, 0.5, blocks.Size(1500), blocks.Score(0.5, [0.25, 0.75], "1 of 2")]
    table = ElementTree.fromstring(markup(blocks.Table("t", [""] * 5, [cells])))
    assert ["".join(cell.itertext()) for cell in table.find(".//tbody/tr")] == [
        "\N{EN DASH}",
        "1,234",
        "0.500",
        "1.5\N{NO-BREAK SPACE}kB",
        "50.0% 25.0 to 75.0% 1 of 2",
    ]
