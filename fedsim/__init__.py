"""Hospitals teach one imaging model in turn, without sharing or keeping images.

Each command is a function here, such as `fedsim.simulate` for `fedsim run`. These, `fedsim.errors`
and `fedsim.extend` are the public Python interface, and the rest is internal.
"""

import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedsim import errors, extend
    from fedsim.api import (
        audit,
        backbones,
        cache,
        check,
        compare,
        delete_run,
        erase,
        evaluate,
        export,
        federate,
        finish,
        import_dataset,
        join,
        load_model,
        monitor,
        predict,
        repeat,
        report,
        reproduce,
        runs,
        score,
        simulate,
        split,
        update,
        validate,
        withdraw,
        zero_shot,
    )

__version__ = "0.3.0"
__all__ = [
    "__version__",
    "audit",
    "backbones",
    "cache",
    "check",
    "compare",
    "delete_run",
    "erase",
    "errors",
    "evaluate",
    "export",
    "extend",
    "federate",
    "finish",
    "import_dataset",
    "join",
    "load_model",
    "monitor",
    "predict",
    "repeat",
    "report",
    "reproduce",
    "runs",
    "score",
    "simulate",
    "split",
    "update",
    "validate",
    "withdraw",
    "zero_shot",
]

# These libraries read their switches once, at import, and every package here imports this first.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
)
# By default torch's threads spin for milliseconds while they wait for each other. On a busy machine
# they then keep out the very thread that they wait for.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")


def __getattr__(name: str) -> Any:
    if name in ("errors", "extend"):
        return importlib.import_module(f"fedsim.{name}")
    if name in __all__:
        _refuse_shadows()
        return getattr(importlib.import_module("fedsim.api"), name)
    raise AttributeError(f"module 'fedsim' has no attribute {name!r}")


def __dir__() -> list[str]:
    """Completion shows the public names, also before they are loaded."""
    return [*{name for name in globals() if name.startswith("__")}.union(__all__)]


def _refuse_shadows() -> None:
    """Flower users often have a server.py of their own, which Python finds before our package."""
    for package in ("server", "sites"):
        found = importlib.util.find_spec(package)
        if found and found.origin and Path(found.origin).parents[1] != Path(__file__).parents[1]:
            raise ImportError(f"{found.origin} hides fedsim's package '{package}'. Rename it.")
