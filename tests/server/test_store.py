import sqlite3
from contextlib import closing

import pytest
from alembic import op
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import inspect
from sqlalchemy.exc import IntegrityError

from fedsim.errors import InputError
from server.store.database import MIGRATIONS, SCHEMA, open_database
from server.store.journal import Journal
from server.store.tables import Base, Site
from server.store.workspace import Workspace


@pytest.fixture
def store(workspace):
    store = Workspace(workspace)
    with store.claim("one"):
        store.create("one", {})
    return store


def test_the_migrations_build_the_schema_that_the_models_describe(store):
    assert ScriptDirectory(MIGRATIONS).get_heads() == [SCHEMA]
    with store.reading() as session:
        assert (
            compare_metadata(MigrationContext.configure(session.connection()), Base.metadata) == []
        )


def test_an_interrupted_migration_leaves_no_half_schema(tmp_path):
    create = op.create_table

    def stop_midway(name, *columns):
        if name == "stages":
            raise KeyboardInterrupt
        create(name, *columns)

    url = f"sqlite:///{tmp_path / 'new.db'}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(op, "create_table", stop_midway)
        with pytest.raises(KeyboardInterrupt):
            open_database(url)
    assert inspect(open_database(url)).has_table("stages")


def test_a_failed_commit_keeps_the_artefact_before_it(store):
    journal = Journal(store, "one")
    journal.commit([Site(run_id="one", name="a", position=1, description={})], {"model": b"good"})
    with pytest.raises(IntegrityError):
        journal.commit(
            [Site(run_id="one", name="a", position=2, description={})], {"model": b"bad"}
        )
    assert journal.read("model") == b"good"


def test_a_newer_database_is_refused_untouched(store, workspace):
    with closing(sqlite3.connect(workspace / "fedsim.db")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")
    before = (workspace / "fedsim.db").read_bytes()
    with pytest.raises(InputError, match="newer fedsim"):
        Workspace(workspace).run_ids()
    assert (workspace / "fedsim.db").read_bytes() == before


def test_a_file_that_is_no_database_is_explained(store, workspace):
    (workspace / "fedsim.db").write_text("not a database" * 20)
    with pytest.raises(InputError, match="Cannot open the database"):
        Workspace(workspace).run_ids()


def test_the_environment_can_name_another_database(workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSIM_DATABASE_URL", f"sqlite:///{tmp_path / 'other.db'}")
    Workspace(workspace).create("one", {})
    assert Workspace(workspace).run_ids() == ["one"]
    assert not (workspace / "fedsim.db").exists()


def test_reading_creates_nothing(workspace):
    assert Workspace(workspace).run_ids() == []
    assert not workspace.exists()
