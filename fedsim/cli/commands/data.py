"""The commands about a federation's data and its cache, before or apart from any run."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from fedsim.cli.options import (
    FEDERATION,
    CacheOption,
    DeviceOption,
    JsonOption,
    PresetOption,
    set_option,
    settings_in,
)
from fedsim.cli.program import Commands
from fedsim.hosting.console import print_csv, print_json, show, status_line

_FederationOrKit = Annotated[
    Path, Argument(metavar="DIR", help="A federation, or the kit of a deployed site.")
]
_KitData = Annotated[
    Path | None, Option(metavar="DIR", help="A kit's images. Default: as in site.toml.")
]


def check(
    folder: _FederationOrKit,
    task: Annotated[
        str | None,
        Option(metavar="NAME", help="classification, multilabel, ordinal or segmentation."),
    ] = None,
    assignments: Annotated[list[str] | None, set_option("A setting, as for fedsim run.")] = None,
    data: _KitData = None,
    cache: Annotated[
        Path | None, Option(metavar="DIR", help="The run's cache, which remembers earlier splits.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    html: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also write a page with sample images. It is patient data."),
    ] = None,
) -> None:
    """Show what each site holds, every problem, and what a run would spend."""
    from fedsim.api.data import checked
    from fedsim.settings.files import anchor_backbone
    from sites.check.printing import print_findings

    def print_them(findings: Any) -> None:
        if as_json:
            print_json(findings.as_json())
        elif findings.sites:
            print_findings(findings)

    given = anchor_backbone(settings_in(assignments), Path()) | ({"task": task} if task else {})
    places = cache, data, html and html.expanduser()
    checked(folder, given, *places, status_line(), print_them).raise_errors()


def split(
    folder: _FederationOrKit,
    run: Annotated[
        str | None, Option("--run", metavar="RUN", help="As this run had it. Default: a new run.")
    ] = None,
    site: Annotated[str | None, Option(metavar="NAME", help="Only this site.")] = None,
    assignments: Annotated[list[str] | None, set_option("A setting, such as seed=1.")] = None,
    data: _KitData = None,
    cache: Annotated[
        Path | None, Option(metavar="DIR", help="The run's cache, which remembers the splits.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of CSV.")] = False,
) -> None:
    """List which cases train, validate and test. It names patients: keep it at the hospital."""
    from sites.check.splits import COLUMNS, split_rows

    given = settings_in(assignments)
    rows = split_rows(folder, run=run, site=site, given=given, data=data, cache=cache)
    if as_json:
        print_json([dict(zip(COLUMNS, row, strict=True)) for row in rows])
    else:
        print_csv(COLUMNS, rows)


def backbones(
    names: Annotated[
        list[str], Argument(metavar="NAME...", help="Candidates for the setting backbone.name.")
    ],
    data: Annotated[Path, Option(metavar="DIR", help=FEDERATION)],
    preset: PresetOption = None,
    assignments: Annotated[
        list[str] | None, set_option("A setting of the images or splits, such as image.size=224.")
    ] = None,
    device: DeviceOption = "auto",
    cache: CacheOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rank backbones on the validation cases, without training. Later runs reuse the features."""
    from sites.check.backbones import print_ranking, rank_backbones

    given, folder = settings_in(assignments), data.expanduser().resolve()
    with status_line() as say:
        result = rank_backbones(folder, names, given, preset or "default", cache, device, say)
    show(result, print_ranking, as_json=as_json)
    if result["failed"]:
        raise Exit(1 if result["ranking"] else 2)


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
            help="Erase it all for good: also the runs' case lists, statistics, splits and scores.",
        ),
    ] = False,
) -> None:
    """Show or erase the cache, which holds data derived from patients' images."""
    from sites.cache.folder import PARTS, REPLACEABLE, limit, measure_and_erase

    most, erased = limit(), PARTS if everything else REPLACEABLE if clear else {}
    folder, sizes = measure_and_erase(given, erased)
    kept = {part: title for part, title in PARTS.items() if part not in erased}
    for heading, parts in (("Erased from", erased), ("Kept in" if erased else "In", kept)):
        if parts:
            print(f"{heading} {folder}:")
        for part, title in parts.items():
            print(f"{sizes[part] / 1e6:10,.1f} MB  {title}")
    if not erased:
        print(f"Features are kept under {most / 1e9:g} GB. FEDSIM_CACHE_GB sets that.")
    elif kept:
        print("Those are patient data that cannot be made again. --erase-patient-data erases them.")


def import_dataset(
    dataset: Annotated[
        str,
        Argument(
            metavar="DATASET",
            help="cyst-x, skin, fetal-planes, fpus23, busi, bus-bra, bus-uclm, acdc, mm-whs, "
            "office-home, chexpert, nih, nnunet, decathlon, or site to split data of your own.",
        ),
    ],
    source: Annotated[
        Path, Argument(metavar="SOURCE", help="The unpacked download. It is only read.")
    ],
    dest: Annotated[Path, Argument(metavar="DEST", help="A new or empty folder.")],
    variant: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="cyst-x: t1, t2 or both. fpus23: anatomy, pose or plane. nnunet, decathlon: a "
            "channel.",
        ),
    ] = None,
    by_column: Annotated[
        str | None, Option(metavar="NAME", help="site: one site for each value in this column.")
    ] = None,
    by_tag: Annotated[
        str | None,
        Option(metavar="KEYWORD", help="site: one for each value of a DICOM tag, as StationName."),
    ] = None,
    cut_dates: Annotated[
        list[str] | None,
        Option("--cut-date", metavar="DATE", help="site: a new site starts then. Repeatable."),
    ] = None,
    deal: Annotated[
        int | None,
        Option(metavar="N", min=2, max=200, help="site: deal its patients at random into N sites."),
    ] = None,
    encoding: Annotated[
        str | None,
        Option(metavar="NAME", help="Of tables that are not in UTF-8, as windows-1251 or gbk."),
    ] = None,
    task: Annotated[
        str | None,
        Option(
            metavar="NAME", help="site: multilabel, if its table has a column for each finding."
        ),
    ] = None,
) -> None:
    """Turn a download into a federation, without copying its images."""
    from fedsim import api

    api.import_dataset(
        dataset,
        source,
        dest,
        variant=variant,
        by_column=by_column,
        by_tag=by_tag,
        cut_dates=cut_dates or (),
        deal=deal,
        encoding=encoding,
        task=task,
    )


COMMANDS: Commands = {
    "check": check,
    "split": split,
    "backbones": backbones,
    "cache": cache,
    "import": import_dataset,
}
