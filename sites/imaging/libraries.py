"""Import the medical libraries safely, on first need: together they take about a second."""

import importlib
import sys
import threading
from functools import cache
from typing import Literal

_importing = threading.Lock()


@cache
def load(package: Literal["highdicom", "nibabel", "pydicom"]) -> None:
    """Call this before importing any part of `package`.

    Each of the three imports GDCM, which imports whatever is named `dl` and fails if that is a
    user's own script or folder. The lock keeps threads from meeting in circular imports.
    """
    with _importing:
        own = sys.modules.get("dl")
        sys.modules["dl"] = None  # type: ignore[assignment]
        try:
            importlib.import_module(package)
        finally:
            del sys.modules["dl"]
            if own is not None:
                sys.modules["dl"] = own
