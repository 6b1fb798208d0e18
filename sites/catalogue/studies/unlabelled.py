"""What a table says of images that need no label, as those do that a model is asked about."""

from dataclasses import replace

from sites.catalogue.case import Case, Listing
from sites.catalogue.pacs import Export
from sites.catalogue.spec import SiteSpec
from sites.catalogue.tables.columns import Table
from sites.catalogue.tables.finder import FileFinder
from sites.catalogue.tables.rows import Row, read_rows
from sites.errors import DataError


def every_row(table: Table, spec: SiteSpec, listing: Listing) -> list[Row]:
    """The catalogue passes over a row without a label, so each is lent one."""
    width = len(table.header)
    naming = [at for role, at in table.columns.items() if role not in ("label", "mask")]
    lines = [
        line._replace(cells=[*(line.cells + [""] * width)[:width], "any", *line.cells[width:]])
        for line in table.lines
        if any(cell for at, cell in enumerate(line.cells) if at in naming)
    ]
    lent = Table(table.path, [*table.header, "label"], table.columns | {"label": width}, lines)
    columns = spec.columns.model_copy(update={"label": None})
    rows = read_rows(lent, spec.model_copy(update={"columns": columns, "aliases": {}}), listing)
    if listing.problems:
        raise DataError(listing.problems)
    return rows


def named_files(
    table: Table, rows: list[Row], spec: SiteSpec, finder: FileFinder
) -> list[tuple[str, Case]]:
    """Each file or folder with what its row says, whose mask is found too."""
    export = Export(spec.path, Listing()) if any(row.keys for row in rows) else None
    named = []
    for row in rows:
        try:
            files = [finder.find(row.case.file)] if row.case.file else []
            if export and row.keys:
                files = [file for series in export.series_of(row.keys) for file in series.files]
            mask = row.case.mask and finder.find(row.case.mask, mask=True)
        except ValueError as error:
            raise DataError(f"{table.path}, line {row.line}: {error}") from None
        named += [(file, replace(row.case, mask=mask)) for file in files]
    return named
