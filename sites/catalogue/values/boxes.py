"""A box as a table's cell gives it."""

import re

BOX_FORM = "x=10:120 y=30:200"

_RANGE = re.compile(r"([xyz]) *= *(\d{1,6}) *: *(\d{1,6})", re.ASCII)


def parse_box(text: str) -> tuple[tuple[int, int], ...]:
    """Four bare numbers could be two corners, or a corner and a size, in either order of axes."""
    ranges = sorted(_RANGE.findall(text.lower()))
    axes, bounds = "".join(r[0] for r in ranges), tuple((int(a), int(b)) for _, a, b in ranges)
    if axes not in ("xy", "xyz") or _RANGE.sub("", text.lower()).strip(" ,;"):
        raise ValueError(
            f"'{text}' is no box. Write it as {BOX_FORM}: in whole pixels from 0, the first that "
            "is inside and the first beyond. For a volume add z."
        )
    if any(start >= stop for start, stop in bounds):
        raise ValueError(f"the box '{text}' is empty. Give each axis its start and then its end.")
    return bounds
