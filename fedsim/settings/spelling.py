"""One spelling for a class, be it typed in a site's table or in a setting."""

import re
import unicodedata
from decimal import Decimal

# 1,000 may be one or a thousand, and stays as it is.
_NUMBER = re.compile(r"[+-]?(?=[.,]?\d)\d{0,25}(?:(?:\.|,(?!\d{3}$))\d{1,25})?(?:e[+-]\d\d?)?")
_PLAIN = dict.fromkeys(map(ord, "\u2010\u2011\u2012\u2013\u2014\u2212"), "-")
_PLAIN |= dict.fromkeys(map(ord, "\xad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"), "")
_FULL_STOP = re.compile(r"(?<=[^\W\d]{2})[.\u3002]$")


def tidy_label(text: str) -> str:
    """'Benign ' and 'benign' are one class, as are full-width and plain letters, or 01 and 1.0."""
    text = " ".join(unicodedata.normalize("NFKC", text).translate(_PLAIN).lower().split())
    if not _NUMBER.fullmatch(text):
        return _FULL_STOP.sub("", text)
    return f"{Decimal(text.replace(',', '.')).normalize():zf}"
