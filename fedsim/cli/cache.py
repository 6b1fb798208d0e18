"""The `fedsim cache` command."""

import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Option, echo

from fedsim.errors import InputError
from sites.cache.folder import cache_folder, files_in, limit, unused

_REPLACEABLE = {"features": "Features of images", "demos": "Demo data"}
_PARTS = _REPLACEABLE | {
    "runs": "Case lists and training state",
    "splits": "Each patient's split",
    "scores": "Scores for each case",
}


def cache(
    given: Annotated[
        Path | None, Option("--cache", metavar="DIR", help="Default: FEDSIM_CACHE, or yours.")
    ] = None,
    clear: Annotated[
        bool,
        Option("--clear", help="Erase demos, and features, which runs make again from images."),
    ] = False,
    everything: Annotated[
        bool,
        Option(
            "--erase-patient-data",
            help="Erase it all for good: also the runs' case lists, splits and saved case scores.",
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
    erased = _PARTS if everything else _REPLACEABLE if clear else {}
    with unused(folder) if erased else nullcontext():
        sizes = {part: sum(f.st_size for f in files_in(folder / part).values()) for part in _PARTS}
        for part in erased:
            _erase(folder / part)
    kept = {part: title for part, title in _PARTS.items() if part not in erased}
    for heading, parts in (("Erased from", erased), ("Kept in" if erased else "In", kept)):
        if parts:
            echo(f"{heading} {folder}:")
        for part, title in parts.items():
            echo(f"{sizes[part] / 1e6:10,.1f} MB  {title}")
    if not erased:
        echo(f"Features are kept under {most / 1e9:g} GB. FEDSIM_CACHE_GB sets that.")
    elif kept:
        echo("Those are patient data that cannot be made again. --erase-patient-data erases them.")


def _erase(folder: Path) -> None:
    try:
        if folder.exists():
            shutil.rmtree(folder)
    except OSError as error:
        raise InputError(
            f"Cannot erase all of {folder}: {error.strerror or error}. Erase the rest by hand."
        ) from error
