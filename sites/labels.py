"""One spelling for each class, so that classes match by name across sites."""

import unicodedata
from collections.abc import Mapping


def tidy_label(text: str) -> str:
    """Lower case with single spaces: 'Benign ' and 'benign' are one class."""
    return " ".join(unicodedata.normalize("NFC", text).lower().split())


def class_name(text: str, aliases: Mapping[str, str]) -> str:
    """The tidy name, or the one it is an alias of. `aliases` are tidy already."""
    label = tidy_label(text)
    return aliases.get(label, label)
