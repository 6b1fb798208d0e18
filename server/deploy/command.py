"""`fedsim deploy`."""

from typer import Typer

app = Typer()
