"""`fedsim import`. It loads the importers only when it is called."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def import_dataset(
    dataset: Annotated[
        str,
        Argument(
            metavar="DATASET",
            help="cyst-x, skin, fetal-planes, fpus23, busi, bus-bra, bus-uclm, acdc, mm-whs, "
            "office-home, or site to split one site of your own.",
        ),
    ],
    source: Annotated[
        Path, Argument(metavar="SOURCE", help="The unpacked download. It is only read.")
    ],
    dest: Annotated[Path, Argument(metavar="DEST", help="A new or empty folder.")],
    variant: Annotated[
        str | None,
        Option(metavar="NAME", help="cyst-x: t1 or t2. fpus23: anatomy, pose or plane."),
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
) -> None:
    """Turn a download into a federation, without copying its images."""
    from sites.importers.catalogue import Options, plan_import
    from sites.importers.summary import print_summary
    from sites.importers.writing import check_destination, write_federation

    source, dest = source.expanduser().resolve(), dest.expanduser().resolve()
    check_destination(dest, source)
    options = Options(variant, by_column, by_tag, cut_dates or [], deal, encoding)
    plan = plan_import(dataset, source, options)
    print_summary(plan, write_federation(plan, dest), dest)
