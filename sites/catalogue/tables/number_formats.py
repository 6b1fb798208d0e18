"""What a spreadsheet shows for a value in a number format."""

import re
from decimal import ROUND_HALF_UP, Decimal
from functools import lru_cache

_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|general|e[+-]0+|.', re.IGNORECASE | re.DOTALL)
_DIGITS = ("0", "#", "?")
_EXACT_BELOW = 10**15


def shown(value: object, number_format: str) -> str | None:
    """7 in the format 000 is 007. None for a format with conditions or fractions.

    Separators of thousands are left out, as they follow the computer and not the workbook.
    """
    sections = _sections(number_format)
    if isinstance(value, str):
        tokens = sections[-1] if "@" in sections[-1] else ["@"]
        return "".join(value if token == "@" else _literal(token) for token in tokens)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if abs(value) >= _EXACT_BELOW:  # A spreadsheet keeps 15 digits.
        return f"{value:.5E}"
    if any(token[:2] in ("[<", "[>", "[=") or token == "/" for s in sections for token in s):
        return None
    numeric = [section for section in sections if "@" not in section] or [["general"]]
    place = 1 if value < 0 else 2 if value == 0 else 0
    tokens = numeric[place if place < len(numeric) else 0]
    sign = "-" if value < 0 and len(numeric) == 1 else ""
    number = Decimal(f"{abs(value):.15g}")
    if any(token.lower() == "general" or token[:2].lower() in ("e+", "e-") for token in tokens):
        words = [token for token in tokens if token.lower() == "general" or token[0] in '"\\']
        plain = f"{number:f}"
        text = "".join(plain if word.lower() == "general" else _literal(word) for word in words)
        return sign + (text or plain)
    return sign + _filled(tokens, number * 100 ** tokens.count("%"))


@lru_cache
def _sections(number_format: str) -> list[list[str]]:
    """For positive numbers, negative ones, zero and text."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _filled(tokens: list[str], number: Decimal) -> str:
    point = tokens.index(".") if "." in tokens else len(tokens)
    before, after = (
        [place for place in places if tokens[place] in _DIGITS]
        for places in (range(point), range(point, len(tokens)))
    )
    rounded = number.quantize(Decimal(10) ** -min(len(after), 12), ROUND_HALF_UP)
    whole, _, decimals = f"{rounded:f}".partition(".")
    whole, decimals = whole.lstrip("0"), decimals.rstrip("0")
    parts = [token if token == "0" else _literal(token) for token in tokens]
    for place, digit in (
        *zip(reversed(before), reversed(whole), strict=False),
        *zip(after, decimals, strict=False),
    ):
        parts[place] = digit
    if before or after:
        first = before[0] if before else point
        parts[first] = whole[: max(0, len(whole) - len(before))] + parts[first]
    return "".join(parts).removesuffix("." if after else "")


def _literal(token: str) -> str:
    if token[0] in '"\\':
        return token[1:].removesuffix('"')
    if token.startswith("[$"):
        return token[2:-1].partition("-")[0]
    return "" if token[0] in "[_*#?," else token
