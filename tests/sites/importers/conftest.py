import csv
import io
from contextlib import redirect_stdout
from types import SimpleNamespace

import pytest

from fedsim.cli.commands.data import import_dataset
from sites.catalogue.federation import read_federation


@pytest.fixture
def source(tmp_path):
    (tmp_path / "downloads").mkdir()
    return tmp_path / "downloads"


@pytest.fixture
def imported(source, tmp_path):
    """Import, then read the result back."""

    def run(dataset, folder=source, dest="federation", **options):
        with redirect_stdout(io.StringIO()) as out:
            import_dataset(dataset, folder, tmp_path / dest, **options)
        federation = read_federation(tmp_path / dest)
        assert federation.ordered
        rows = {}
        for site in federation.sites:
            with (site.path / "labels.csv").open(encoding="utf-8", newline="") as file:
                rows[site.name] = list(csv.DictReader(file))
        return SimpleNamespace(
            out=out.getvalue(),
            dest=tmp_path / dest,
            specs={site.name: site for site in federation.sites},
            rows=rows,
            sizes=[(name, len(table)) for name, table in rows.items()],
            everything=[row for table in rows.values() for row in table],
        )

    return run
