"""The label of a case with several findings: all that is known of it, as `mass=1|oedema=0`.

A finding that it does not name is unknown there.
"""

from collections.abc import Mapping

SEPARATOR = "|"


def as_label(states: Mapping[str, bool]) -> str:
    return SEPARATOR.join(f"{name}={int(states[name])}" for name in sorted(states))


def states_in(label: str) -> dict[str, bool]:
    return {part[:-2]: part[-1] == "1" for part in label.split(SEPARATOR) if part}


def present_in(label: str) -> list[str]:
    return [name for name, is_there in states_in(label).items() if is_there]
