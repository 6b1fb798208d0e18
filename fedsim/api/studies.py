"""The functions that make many runs, to answer one question. Their progress goes to stderr."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.api.arguments import (
    AnyMethod,
    Data,
    File,
    Json,
    Values,
    gather,
    listed,
    maybe_path,
    method_name,
    open_workspace,
    to_path,
)
from fedsim.errors import InputError
from fedsim.hosting.console import fedsim_command

if TYPE_CHECKING:
    from server.compare.comparison import Comparison
    from server.compare.reproduction import Reproduction
    from server.compare.validation.running import Validation


def compare(
    data: "Data | None" = None,
    *,
    demo: str | None = None,
    study: str | None = None,
    methods: "AnyMethod | Iterable[AnyMethod]" = (),
    seeds: int | Iterable[int] | None = None,
    folds: int | None = None,
    orders: str | Iterable[str] = (),
    vary: Mapping[str, Iterable[Any]] | None = None,
    task: str | None = None,
    preset: str | None = None,
    settings: Values | None = None,
    config: File | None = None,
    score: str | None = None,
    search: bool | Iterable[float] = False,
    validation: bool = False,
    devices: str | Iterable[str] = "auto",
    dry_run: bool = False,
    to: File | None = None,
    workspace: File | None = None,
    cache: File | None = None,
) -> Any:
    """Run methods over seeds, orders and settings, and test the others against the first.

    `seeds` is how many, or a list of them. `vary` gives the values to try for settings, as in
    `{"train.epochs": [2, 6]}`. `search` chooses each row's learning rate on validation data, among
    these factors if it is a list. `to` is a folder for tables and figures.

    Returns the comparison, whose `failed` names the runs that are left out; or with `dry_run` the
    list of runs. Call it again to go on where it stopped.
    """
    from server.compare.comparison import Comparison
    from server.compare.design import FACTORS, Request

    varied = [f"{key}={_joined(map(_as_toml, listed(each)))}" for key, each in (vary or {}).items()]
    factors = FACTORS if search is True else None if search is False else _joined(search)
    request = Request(
        study,
        _joined(map(method_name, listed(methods))) or None,
        _joined(orders) or None,
        varied,
        _seeds(seeds),
        _folds(folds),
        score,
        validation,
        factors,
    )
    demo = demo or ("lesions" if data is None else None)
    options = gather(
        settings, data=data, demo=demo, cache=cache, preset=preset, config=config, task=task
    )
    work = Comparison(request, options, open_workspace(workspace), _joined(devices), maybe_path(to))
    return work.plan() if dry_run else _finish(work)


def reproduce(
    paper: str,
    data: File,
    *,
    methods: str | Iterable[str] = (),
    seeds: int | Iterable[int] | None = None,
    settings: Values | None = None,
    config: File | None = None,
    devices: str | Iterable[str] = "auto",
    dry_run: bool = False,
    to: File | None = None,
    workspace: File | None = None,
    cache: File | None = None,
) -> Any:
    """Run the recipe of the `paper` "dk-ddil" on imported `data`, with its figures beside ours.

    `methods` are baselines to add, or "all". The rest is as in `compare`.
    """
    from server.compare.reproduction import Reproduction, check_paper

    check_paper(paper)
    refuse_download(to_path(data).resolve())
    work = Reproduction(
        gather(settings, config=config, data=data, cache=cache),
        open_workspace(workspace),
        methods=_joined(methods) or None,
        seeds=_seeds(seeds),
        devices=_joined(devices),
        to=maybe_path(to),
    )
    return work.plan() if dry_run else _finish(work)


def validate(
    data: "Data | None" = None,
    *,
    demo: str | None = None,
    method: "AnyMethod | None" = None,
    schedule: str | None = None,
    seeds: int | Iterable[int] | None = None,
    folds: int | None = None,
    task: str | None = None,
    preset: str | None = None,
    settings: Values | None = None,
    config: File | None = None,
    devices: str | Iterable[str] = "auto",
    dry_run: bool = False,
    to: File | None = None,
    workspace: File | None = None,
    cache: File | None = None,
) -> Any:
    """Leave out each hospital in turn, and test the others' model there.

    The arguments, and what it returns, are as in `compare`.
    """
    from server.compare.validation.running import Validation

    options = gather(
        settings,
        data=data,
        demo=demo or ("lesions" if data is None else None),
        cache=cache,
        preset=preset,
        config=config,
        method=method,
        schedule=schedule,
        task=task,
    )
    work = Validation(
        options,
        open_workspace(workspace),
        seeds=_seeds(seeds),
        folds=_folds(folds),
        devices=_joined(devices),
        to=maybe_path(to),
    )
    return [job.as_json() for job in work.jobs] if dry_run else _finish(work)


def _finish(work: "Comparison | Reproduction | Validation") -> Json:
    result = work.finish()
    if work.folder:
        work.folder.write(result)
    return result


def _joined(values: object) -> str:
    return ",".join(map(str, listed(values)))


def _seeds(seeds: int | Iterable[int] | None) -> str | None:
    """The comma tells a list of one seed from a count."""
    if seeds is None:
        return None
    return (
        f"{_joined(seeds)},"
        if isinstance(seeds, Iterable) and not isinstance(seeds, str)
        else str(seeds)
    )


def _folds(folds: int | None) -> int | None:
    if folds is not None and not 2 <= folds <= 100:
        raise InputError("Give folds a number from 2 to 100.")
    return None if folds is None else int(folds)


def _as_toml(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    return json.dumps("none" if value is None else value, ensure_ascii=False, default=str)


def refuse_download(folder: Path) -> None:
    """With the command that imports it."""
    from server.compare.reproduction import DATA_SETS
    from sites.catalogue.federation import federation_file
    from sites.importers.catalogue import Options, plan_import

    if not folder.is_dir() or federation_file(folder):
        return
    importers = [each.importer for each in DATA_SETS.values()]
    for name in importers:
        try:
            plan = plan_import(name, folder, Options(None, None, None, [], None))
        except InputError:
            continue
        dest = f"{folder}-federation"
        raise InputError(
            f"{folder} is a download of {plan.name}. Import it, which copies no image, and give "
            f"--data the new folder:\n{fedsim_command('import', name, str(folder), dest)}"
        )
    raise InputError(
        f"{folder} has no federation.toml, and is no whole download of {', '.join(importers)}. "
        "Give --data a folder that 'fedsim import' made of one of those."
    )
