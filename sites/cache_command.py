"""The `fedsim cache` command."""

import shutil
from pathlib import Path
from typing import Annotated

from typer import Option, echo

from fedsim.errors import InputError
from sites.cache_folder import cache_folder
from sites.cache_limit import files_in, limit

_PARTS = {
    "features": "Features of images",
    "runs": "Case lists and training state",
    "scores": "Scores for each case",
    "demos": "Demo data",
}


def cache(
    given: Annotated[
        Path | None, Option("--cache", metavar="DIR", help="Default: FEDSIM_CACHE, or yours.")
    ] = None,
    clear: Annotated[
        bool,
        Option(
            "--clear",
            help="Erase it, saved case scores too. An unfinished run then repeats its last stage.",
        ),
    ] = False,
) -> None:
    """Show or erase the cache, which holds data derived from patients' images."""
    most = limit()
    if given and not given.expanduser().is_dir():
        raise InputError(f"{given} is not a folder. Give the one that runs were given as --cache.")
    folder = cache_folder(given)
    if not (folder / "CACHEDIR.TAG").exists():
        raise InputError(
            f"{folder} held other files before fedsim used it, or is no cache, so nothing in it "
            f"is touched. A cache's own sub-folders are {', '.join(_PARTS)}: erase them by hand."
        )
    echo(f"{'Erased from' if clear else 'In'} {folder}:")
    for part, title in _PARTS.items():
        size = sum(facts.st_size for facts in files_in(folder / part).values())
        if clear and (folder / part).exists():
            shutil.rmtree(folder / part)
        echo(f"{size / 1e6:10,.0f} MB  {title}")
    if not clear:
        echo(f"Features are kept under {most / 1e9:g} GB. FEDSIM_CACHE_GB sets that.")
