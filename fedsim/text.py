"""The one way in which a user's file becomes text. Nothing is guessed."""

import codecs
from pathlib import Path

from fedsim.errors import InputError

# UTF-32 comes first, because its little-endian mark begins as that of UTF-16.
_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "UTF-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "UTF-16",
    (codecs.BOM_UTF8,): "UTF-8",
}


def read_text(path: Path, encoding: str | None = None, advice: str = "Save it as UTF-8.") -> str:
    """By its byte-order mark, else in the stated `encoding`, else in UTF-8. Lines end in LF."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    name = next((n for marks, n in _MARKS.items() if data.startswith(marks)), encoding or "UTF-8")
    try:
        text = data.decode(name)
    except UnicodeError as error:
        raise InputError(f"{path} is not {name} text. {advice}") from error
    if "\0" in text:  # UTF-16 without its mark, or no text at all.
        raise InputError(f"{path} is not {name} text: it holds NUL characters. {advice}")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def known_encoding(name: str) -> str:
    """`name`, if text can be read in it. Raises ValueError."""
    try:
        b"text".decode(name, "replace")
    except (LookupError, ValueError):
        raise ValueError(
            f"'{name}' is no encoding. Give one such as windows-1252, windows-1251 or gbk"
        ) from None
    return name
