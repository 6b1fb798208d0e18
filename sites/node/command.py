"""`fedsim site`."""

from typer import Typer

app = Typer()
