"""What a page is made of. The screen and the HTML report draw the same blocks.

Every string here is plain text, whoever wrote it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import altair as alt

Drawing = alt.Chart | alt.LayerChart | alt.FacetChart
Unit = Literal["percent", "points", "plain"]
"""How a fraction reads: 81.2%, a change of +3.1 points, or 0.812."""


@dataclass(frozen=True)
class Score:
    """A fraction with its 95% interval. `note` gives its counts, or why it is undefined."""

    value: float | None
    interval: Sequence[float] | None = None
    note: str = ""
    unit: Unit = "percent"
    unsure: bool = False
    """It rests on too few patients to judge by."""


@dataclass(frozen=True)
class Swatch:
    """A name beside the colour that it has in charts and pictures."""

    name: str
    colour: str


@dataclass(frozen=True)
class Count:
    number: int
    note: str = ""
    estimated: bool = False


@dataclass(frozen=True)
class Size:
    bytes: int


Cell = str | int | float | Score | Count | Swatch | Size | None


@dataclass(frozen=True)
class Byline:
    """Under a page's title: that this is not for diagnosis, and which run it is."""

    facts: Sequence[str] = ()
    synthetic: bool = False
    split_by_image: bool = False
    worse: bool = False


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Sentences:
    """Findings, one a line."""

    lines: Sequence[str]


@dataclass(frozen=True)
class Lead:
    """A paragraph that introduces what follows."""

    text: str


@dataclass(frozen=True)
class Note:
    """Small print: how to read what stands above it."""

    text: str


@dataclass(frozen=True)
class Notice:
    tone: Literal["info", "warning", "error"]
    text: str


@dataclass(frozen=True)
class Command:
    line: str


@dataclass(frozen=True)
class Figures:
    """A row of large numbers, by title."""

    cells: dict[str, Cell]


@dataclass(frozen=True)
class Table:
    """`name` is unique on its page, and names the CSV file. A row's first cell heads the row."""

    name: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    shown: bool = True
    """If not, it holds the numbers of the chart above it, and is only offered as a file."""
    about: Mapping[str, str] = field(default_factory=dict)
    """What the page says around it. The file, which travels alone, has a column for each."""


@dataclass(frozen=True)
class Box:
    title: str
    lines: Sequence[str] = ()


@dataclass(frozen=True)
class Flow:
    """A diagram, from the top down. What is `lost` goes off to the side."""

    found: Box
    lost: Box
    kept: Box
    parts: Sequence[Box]


@dataclass(frozen=True)
class Chart:
    """`description` is for those who cannot see it."""

    description: str
    chart: Drawing


@dataclass(frozen=True)
class Columns:
    columns: Sequence[Sequence["Block"]]


Written = Byline | Heading | Sentences | Lead | Note | Notice | Command | Figures | Table | Flow
"""Each has a macro in templates/blocks.html, as have the classes of cells."""
Block = Written | Chart | Columns
Blocks = Iterator[Block]
