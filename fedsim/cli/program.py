"""Make a program of commands, which ends with one message and the right exit code."""

import io
import signal
import sys
from collections.abc import Callable, Mapping
from typing import NoReturn

import typer.core

from fedsim.errors import FedsimError

_INTERRUPTED = 130
Commands = Mapping[str, Callable[..., object]]


def group(
    commands: Commands, help_text: str | None = None, before: Callable[..., object] | None = None
) -> typer.Typer:
    """Commands, or further groups, by name. A program of just one command needs no name typed.

    `before` takes the group's own options, and is also called when no command is named.
    """
    app = typer.Typer(
        help=help_text,
        no_args_is_help=before is None,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    if before:
        app.callback(invoke_without_command=True)(before)
    for name, command in commands.items():
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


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
    if sys.platform == "win32":  # All that one process can send another there, short of a kill.
        signal.signal(signal.SIGBREAK, stop)
    # Into a file or a pipe, Windows would write in a code page that lacks most letters.
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors, line_buffering=True)
    try:
        app()
    except BaseException as error:
        # A library that is interrupted while it loads may raise anything at all.
        if stopped:
            sys.exit(_INTERRUPTED)
        if not isinstance(error, FedsimError | OSError):
            raise
        print(f"Error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, FedsimError) else 1)
    sys.exit(0)
