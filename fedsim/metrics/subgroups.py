"""What the setting `subgroups` asks for, and which groups are large enough to leave a site."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim.errors import InputError

FEWEST_IN_GROUP, FEWEST_PATIENTS_IN_GROUP = 10, 3
_WITH_EDGES = re.compile(r"(.+):([-+<>=\d.,;\s]*)")
_EDGE = re.compile(r"-?(?=[.,]?\d)\d{0,12}(?:[.,]\d{1,12})?")
_AGE = re.compile(r"(?:patient)?(?:age|alter|edad)(?:at\w+|in)?(?:years?|yrs?|y|approx)?")


class Grouping(NamedTuple):
    """One entry of `subgroups`. Edges come from the setting, and never from a site's data."""

    column: str
    edges: tuple[Decimal, ...] = ()
    """Each begins a band. Without any, each value is a group."""

    @property
    def is_age(self) -> bool:
        return bool(_AGE.fullmatch(re.sub(r"[\W_]", "", self.column.lower())))

    @property
    def bands(self) -> list[str]:
        """Their names, lowest first."""
        in_years = self.is_age and not any(edge % 1 for edge in self.edges)
        inner = [
            f"{low:f}-{high - 1:f}" if in_years and high - low > 1 else f"{low:f} to under {high:f}"
            for low, high in pairwise(self.edges)
        ]
        return [f"under {self.edges[0]:f}", *inner, f"{self.edges[-1]:f}+"] if self.edges else []


def grouping(entry: str) -> Grouping:
    """Of 'sex', 'age:40,60' or, with decimal commas, 'bmi:18,5;25'. Raises InputError."""
    if not (match := _WITH_EDGES.fullmatch(entry)):
        return Grouping(entry)
    column, listed = match[1].strip(), match[2].strip()
    typed = re.split(r"\s*;\s*" if ";" in listed else r"\s*,\s*|\s+", listed.rstrip(";, "))
    if all(map(_EDGE.fullmatch, typed)):
        edges = tuple(Decimal(text.replace(",", ".")).normalize() + 0 for text in typed)
        # 1,000 and 18,05 are one number each.
        padded = ";" not in listed and any(re.match(r"0\d", text) for text in typed)
        if not padded and all(low < high for low, high in pairwise(edges)):
            return Grouping(column, edges)
    raise InputError(
        f"In subgroups, '{entry}' needs rising numbers after the colon, each of which begins a "
        f"band. Write them as in '{column}:40,60' or '{column}:18.5,25'."
    )


def in_order(groups: Iterable[str]) -> list[str]:
    """Bands and numbers from the lowest up, and then the others by name."""

    def place(name: str) -> tuple[float, str]:
        start = re.match(r"(under )?(-?\d+(?:\.\d+)?)", name)
        return (math.inf if not start else -math.inf if start[1] else float(start[2])), name

    return sorted(groups, key=place)


def large_groups(
    values: NDArray[np.str_], patients: NDArray[Any], floor: int
) -> dict[str, NDArray[np.bool_]]:
    """The cases with each value that may be reported. `floor` can raise the fewest patients."""

    def large(members: NDArray[np.bool_]) -> bool:
        enough = len(np.unique(patients[members])) >= max(floor, FEWEST_PATIENTS_IN_GROUP)
        return enough and int(members.sum()) >= FEWEST_IN_GROUP

    groups = {value: values == value for value in np.unique(values).tolist() if value}
    groups = {value: members for value, members in groups.items() if large(members)}
    rest = ~np.isin(values, list(groups))
    if groups and rest.any() and not large(rest):  # The site's totals would give the rest away.
        del groups[min(groups, key=lambda value: groups[value].sum())]
    return groups
