"""One colour and one marker for each hospital."""

from itertools import cycle

from dashboard.blocks import Swatch
from server.reporting.reports import Report

# From Paul Tol's schemes for colour-blind readers; all show on white and on near-black.
PALETTE = ["#4477AA", "#EE6677", "#228833", "#CCBB44", "#66CCEE", "#AA3377", "#EE7733"]
SHAPES = ["circle", "square", "triangle-up", "diamond", "cross", "triangle-down"]
GREY = "#888888"
INK = "currentColor"
"""The page's text colour, whichever the theme."""


def hospitals(report: Report) -> dict[str, Swatch]:
    """In the run's order. Colours go by date and name, so no schedule or seed changes them."""
    sites = report["sites"]
    by_date = sorted(sites, key=lambda name: (sites[name]["joined"] or "", name))
    colours = dict(zip(by_date, cycle(PALETTE), strict=False))
    return {name: Swatch(name, colours[name]) for name in report["order"]}
