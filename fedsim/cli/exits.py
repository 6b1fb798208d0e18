"""Run a command so that it ends with one message and the right exit code."""

import io
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

import typer.core

from fedsim.errors import FedsimError

INTERRUPTED = 130


def new_app(help_text: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=help_text,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


def run_to_exit(app: Callable[[], object]) -> NoReturn:
    stopped = False

    def stop(*_: object) -> None:
        nonlocal stopped
        stopped = True
        raise KeyboardInterrupt

    # Else Typer escapes a help page's "[default: ...]" for rich, though rich does not print it.
    typer.core.HAS_RICH = False
    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace", line_buffering=True)
    try:
        app()
    except BaseException as error:
        # A library that is interrupted while it loads may raise anything at all.
        if stopped:
            sys.exit(INTERRUPTED)
        if not isinstance(error, FedsimError | OSError):
            raise
        print(f"Error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, FedsimError) else 1)
    sys.exit(0)
