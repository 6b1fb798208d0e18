"""The functions about a federation's data and its cache, before or apart from any run."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from datetime import date
from pathlib import Path
from typing import Any

from fedsim.api.arguments import (
    Data,
    File,
    Json,
    Tables,
    Values,
    folder_of,
    gather,
    listed,
    maybe_path,
    to_path,
)
from fedsim.errors import InputError
from fedsim.hosting.console import note


def federate(
    tables: Tables, *, root: File = ".", cache: File | None = None, **description: Any
) -> Path:
    """Lay out pandas tables as a federation in the cache, and return its folder.

    `simulate` does this itself. Call it to start relative paths at another `root` than the working
    folder, or to give keys of federation.toml, such as `order`, `structures` or `table`.
    """
    from sites.catalogue.federation import read_federation
    from sites.importers.frames.keeping import write_frames

    folder = write_frames(tables, to_path(root).absolute(), description, maybe_path(cache))
    read_federation(folder)
    return folder


def check(
    folder: Data,
    *,
    task: str | None = None,
    settings: Values | None = None,
    data: File | None = None,
    cache: File | None = None,
    html: File | None = None,
) -> Json:
    """What each site holds, every problem, and what a run would spend.

    `folder` is a federation, tables, or a kit whose images are in `data`. A problem in the data
    raises nothing: `can_run` is then False. `html` is a page to write, with sample images: that is
    patient data.
    """
    given, where = gather(settings, task=task).values, folder_of(folder, cache)
    places = maybe_path(cache), maybe_path(data), maybe_path(html)
    return dict(checked(where, given, *places, nullcontext(str), lambda _: None).as_json())


def checked(
    folder: Path,
    given: Json,
    cache: Path | None,
    data: Path | None,
    page: Path | None,
    status: AbstractContextManager[Callable[[str], object]],
    show: Callable[[Any], None],
) -> Any:
    """For the function and the command alike. `show` has the findings before the page is made."""
    from sites.check.federation import check_federation

    if page:
        from sites.check.page.writing import check_place, write_page

        check_place(page)
    with status as say:
        findings = check_federation(
            folder, lambda site: say(f"Reading {site}"), given, cache, data, measure=bool(page)
        )
    show(findings)
    if page and findings.sites:
        write_page(page, findings)
        note(f"Wrote {page}. It holds patients' images: keep it where they are kept.")
    return findings


def split(
    folder: Data,
    *,
    run: str | None = None,
    site: str | None = None,
    settings: Values | None = None,
    data: File | None = None,
    cache: File | None = None,
) -> list[Json]:
    """Which cases train, validate and test: in this `run`, or else in a new one.

    `folder` is as for `check`. The rows name patients, so keep them at the hospital.
    """
    from sites.check.splits import COLUMNS, split_rows

    rows = split_rows(
        folder_of(folder, cache),
        run=run,
        site=site,
        given=gather(settings).values,
        data=maybe_path(data),
        cache=maybe_path(cache),
    )
    return [dict(zip(COLUMNS, row, strict=True)) for row in rows]


def backbones(
    names: str | Iterable[File],
    data: Data,
    *,
    preset: str = "default",
    settings: Values | None = None,
    device: str = "auto",
    cache: File | None = None,
) -> Json:
    """Rank candidates for the setting backbone.name on the validation cases, without training.

    Those that cannot be used are under `failed`. Later runs reuse the features.
    """
    from sites.check.backbones import rank_backbones

    if not (wanted := [str(name) for name in listed(names)]):
        raise InputError("Name at least one backbone.")
    folder, given = folder_of(data, cache).resolve(), gather(settings).values
    return rank_backbones(folder, wanted, given, preset, maybe_path(cache), device, lambda _: None)


def cache(
    folder: File | None = None, *, clear: bool = False, erase_patient_data: bool = False
) -> Json:
    """The cache's `folder`, and the bytes in each part that is `kept` and that was `erased`.

    `clear` erases demos and features, which runs make again. `erase_patient_data` erases it all
    for good: also the runs' case lists, statistics, splits, scores and tables.
    """
    from sites.cache.folder import PARTS, REPLACEABLE, measure_and_erase

    erased = PARTS if erase_patient_data else REPLACEABLE if clear else {}
    found, sizes = measure_and_erase(maybe_path(folder), erased)
    return {
        "folder": str(found),
        "kept": {part: size for part, size in sizes.items() if part not in erased},
        "erased": {part: sizes[part] for part in erased},
    }


def import_dataset(
    dataset: str,
    source: File,
    dest: File,
    *,
    variant: str | None = None,
    by_column: str | None = None,
    by_tag: str | None = None,
    cut_dates: str | date | Iterable[str | date] = (),
    deal: int | None = None,
    encoding: str | None = None,
    task: str | None = None,
) -> Path:
    """Turn a download into a federation in the new folder `dest`, as `fedsim import` does.

    No image is copied. It prints what was taken and what was left out, and returns the folder.
    """
    from sites.importers.catalogue import Options, plan_import
    from sites.importers.summary import print_summary
    from sites.importers.writing import check_destination, write_federation

    if deal is not None and not 2 <= deal <= 200:
        raise InputError("Give deal a number of sites, from 2 to 200.")
    source, dest = to_path(source).resolve(), to_path(dest).resolve()
    check_destination(dest, source)
    days = [str(day) for day in listed(cut_dates)]
    options = Options(variant, by_column, by_tag, days, deal, encoding, task)
    plan = plan_import(dataset, source, options)
    print_summary(plan, write_federation(plan, dest), dest)
    return dest
