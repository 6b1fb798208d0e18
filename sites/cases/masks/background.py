"""Which values of a site's masks are background: those that it names, black, or what surrounds."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from fedsim.errors import InputError, first_few
from sites.catalogue.federation import SiteSpec

BACKGROUND, BLACK = "background", "0"


class Layout(NamedTuple):
    """Where one mask's values lie."""

    file: str
    values: frozenset[str]
    """Black included."""
    corners: frozenset[str]
    outer: str | None
    """The value that holds most of its corners and most of its rim."""


def backgrounds(spec: SiteSpec, masks: Collection[Layout], names: Mapping[str, str]) -> set[str]:
    """`names` are those that the site gives to values. Raises InputError where it is in doubt."""
    found = {value for value, name in names.items() if name == BACKGROUND}
    if BLACK in found:
        return found
    held = Counter(value for mask in masks for value in mask.values)
    around = Counter(mask.outer for mask in masks)
    surrounding = {value for value in held if value != BLACK and 2 * around[value] > held[value]}
    if names.keys() - found:  # A stray value is then refused as standing for no structure.
        surrounding = {v for v in surrounding if v in names or 2 * around[v] > len(masks)}
    black_inside = any(BLACK in mask.values for mask in masks if mask.outer in surrounding)
    for value in sorted(surrounding - found):
        # Black on white may be a lesion, or a hole in a structure that fills the image.
        if (
            value in names
            or 2 * around[value] <= len(masks)
            or (black_inside and BLACK not in names)
        ):
            raise _in_doubt(spec, value, [mask for mask in masks if mask.outer == value])
    if not (BLACK in names or black_inside or (found and held.keys() - found == {BLACK})):
        found.add(BLACK)
    found |= surrounding
    if not found & held.keys() and (BLACK in names or not names):
        commonest = Counter(v for mask in masks for v in sorted(mask.corners)).most_common(1)[0][0]
        raise InputError(
            f"The masks at {spec.path} hold {first_few(sorted(held))}, and none of these is "
            f"clearly the background. {_how_to_name(spec, commonest)}."
        )
    if inverted := [mask.file for mask in masks if _is_inverted(mask, found)]:
        advice = f" If they are right: {_how_to_name(spec, BLACK)}." if BLACK in found else ""
        raise InputError(
            f"Masks at {spec.path} look inverted, with a structure where the background should "
            f"be: {first_few(inverted)}. Save all with the same background.{advice}"
        )
    return found


def _is_inverted(mask: Layout, background: set[str]) -> bool:
    if mask.outer is None or mask.corners & background:
        return False
    return bool(mask.values & background) or mask.values == {BLACK}


def _in_doubt(spec: SiteSpec, value: str, masks: list[Layout]) -> InputError:
    return InputError(
        f"The background of the masks at {spec.path} is in doubt: {value} fills the edge of "
        f"{first_few([mask.file for mask in masks], 3)}. {_how_to_name(spec, value)}, or "
        f"{BACKGROUND} = 0 if {value} is a structure."
    )


def _how_to_name(spec: SiteSpec, value: str) -> str:
    written = f'"{value}"' if value.startswith("#") else value
    return (
        f'Name the background under [sites."{spec.name}".structures] in federation.toml, or '
        f"[site.structures] in a node's site.toml, as in {BACKGROUND} = {written}"
    )
