"""Labels whose meaning a site must state, and aliases that state nothing."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from fedsim.errors import first_few
from sites.catalogue.case import Listing
from sites.catalogue.spec import SiteSpec
from sites.catalogue.values.labels import classes_of, tidy_label

_TWO_SENSES = {"tbc": "tuberculosis", "missing": "a finding"}


def site_classes(typed: Iterable[str], spec: SiteSpec, listing: Listing) -> dict[str, str]:
    """The class for each label as the site typed it, or blank."""
    classes = classes_of(typed, spec.aliases)
    listing.labels |= set(map(tidy_label, classes))
    named = set(classes.values()) - {""}
    dashes = [text for text in classes if tidy_label(text) == "-" and not classes[text]]
    if dashes and len(named) == 1 and "-" not in spec.aliases:
        listing.problems.append(
            f"{spec.path}: beside the one class '{min(named)}', the label '-' may be a class or "
            f'a gap. Put "-" = "negative", or another name, or "-" = "n/a" under '
            f"[sites.{spec.name}.aliases] in federation.toml."
        )
    for text, label in sorted(classes.items()):
        if not label and (word := tidy_label(text)) in _TWO_SENSES and word not in spec.aliases:
            listing.problems.append(
                f"{spec.path}: the label '{text}' may be {_TWO_SENSES[word]}, or say that there is "
                f'no label. Put {word} = "{word}" or {word} = "n/a" under '
                f"[sites.{spec.name}.aliases] in federation.toml."
            )
    if tenths := [text for text in classes if re.fullmatch(r"[1-9]\d*\.1", text)]:
        listing.problems += [
            f"{spec.path}: the labels '{text}' and '{text}0' are one number, but may be two "
            "codes. Spell them alike, or give one of them a name."
            for text in sorted(tenths)
            if f"{text}0" in classes
        ]
    return classes


def idle_aliases(sites: Iterable[tuple[SiteSpec, Listing]]) -> tuple[list[str], list[str]]:
    """Problems and warnings about aliases that match no label at any site that they are for.

    One that nearly matches a label is misspelt, and that label would stay a class of its own.
    """
    labels: dict[tuple[str, str], set[str]] = {}
    mapped: set[str] = set()
    for spec, listing in sites:
        mapped |= {*spec.aliases, *spec.aliases.values()}
        for alias in spec.aliases.items():
            labels.setdefault(alias, set()).update(listing.labels)
    problems, idle = [], []
    for (name, target), found in labels.items():
        if name in found or not found:
            continue
        alike = [label for label in found - mapped if _grade(label) == _grade(name)]
        if nearest := get_close_matches(name, alike, n=1, cutoff=0.8):
            problems.append(
                f"The alias '{name}' matches no label. Did you mean '{nearest[0]}'? That would "
                f"stay apart from '{target}'. Correct the alias in federation.toml, or remove it."
            )
        else:
            idle.append(f"'{name}'")
    warning = f"Aliases that match no label change nothing: {first_few(idle)}. Check the spelling."
    return problems, [warning] if idle else []


def _grade(label: str) -> list[str]:
    """What sets apart names that are meant to be alike, such as grade 1 and grade 2."""
    return re.findall(r"\d+[a-d]?|\b(?:[ivx]+|[a-z])\b|\+", label)
