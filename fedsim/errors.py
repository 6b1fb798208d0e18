"""Errors that are meant for people: each message names the cause and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches

__all__ = ["FedsimError", "InputError", "RunError"]


class FedsimError(Exception):
    """The base of fedsim's errors."""

    exit_code = 1


class InputError(FedsimError):
    """A flag, setting, path or file cannot be used."""

    exit_code = 2


class RunError(FedsimError):
    """A run could not go on. Its finished steps are kept."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists them all."""
    choices = sorted(known)
    if nearest := get_close_matches(word, choices, n=1, cutoff=0.7):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}."


def first_few(items: Iterable[str], most: int = 5) -> str:
    """A list for a message, cut short: 'a, b and 7 more'."""
    names = list(items)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
