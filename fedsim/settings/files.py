"""Settings as people write them: in TOML files and KEY=VALUE flags."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedsim.errors import InputError
from fedsim.text import read_text

PATH_SETTINGS = ("backbone.name", "zero_shot.model", "zero_shot.weights")
"""Those that name weights either on a hub or on this machine's disk."""
_TOKENS = re.compile(r"""#.*|'[^']*'|"(?:\\.|[^"\\])*"?""")
# No name or path holds a tab or a line break, so "D:\new\table" can only be a mistake.
_MEANT_ESCAPES = re.compile(r'\\(?:[\\"]|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})')
_CURLY = re.compile("[\\u2018-\\u201f]")


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as dotted names."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def parse_assignment(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where the value is TOML or else plain text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals and value):
        raise InputError(f"--set needs KEY=VALUE, as in --set train.epochs=2, but got '{text}'.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, {"true": True, "false": False}.get(value.lower(), value)


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    lines = text.split("\n")
    for number, line in enumerate(lines, start=1):
        quoted = [token for token in _TOKENS.findall(line) if token.startswith('"')]
        if any("\\" in _MEANT_ESCAPES.sub("", token) for token in quoted):
            raise InputError(
                f"{path}, line {number}: a backslash between double quotes starts an escape in "
                "TOML. Write the path with forward slashes, or between single quotes: "
                r"'C:\Users\me'."
            )
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = (lines[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]).strip()
        advice = "Use straight quotation marks in" if _CURLY.search(line) else "Mend"
        raise InputError(f"{path} is not valid TOML: {error}. {advice}: {line[:200]}") from error


def anchor_backbone(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Flatten `values`, and make paths to weights absolute so that a run resumes from anywhere."""
    flat = flatten(values)
    for key in PATH_SETTINGS:
        name = flat.get(key)
        if isinstance(name, str | Path) and name:
            path = folder / Path(name).expanduser()
            if path.is_file() if key == "zero_shot.weights" else path.is_dir():
                flat[key] = str(path.resolve())
    return flat


def explain(error: ValidationError) -> str:
    """pydantic's findings as one line."""
    findings = []
    for finding in error.errors():
        name = ".".join(str(part) for part in finding["loc"])
        if finding["type"] == "value_error":
            findings.append(finding["msg"].removeprefix("Value error, "))
        elif finding["type"] == "extra_forbidden":
            findings.append(f"{name} is not a known key")
        else:
            rule = finding["msg"].replace("Input should", "it should")
            findings.append(f"{name} is {finding['input']!r}, but {rule[0].lower()}{rule[1:]}")
    return "; ".join(findings)
