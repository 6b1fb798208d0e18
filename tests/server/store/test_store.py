import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from alembic import op
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import inspect, select, text
from sqlalchemy.exc import IntegrityError

import fedsim
from fedsim.errors import InputError, RunError
from server.reporting.reports import build_report
from server.store.database import MIGRATIONS, SCHEMA, open_database
from server.store.journal import Journal
from server.store.tables import Base, Site, Turn
from server.store.workspace import Workspace
from tests.helpers import ROOT, free_port, outcome, start_python
from tests.server.runs.test_resume import stop_at_commit
from tests.server.store.postgres import new_database, running_postgres


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.postgres)])
def url(request, tmp_path, monkeypatch):
    """An empty database of each kind, which workspaces then use."""
    if request.param == "sqlite":
        url = f"sqlite:///{tmp_path / 'named.db'}"
    else:
        url = new_database(request.getfixturevalue("postgres"))
    monkeypatch.setenv("FEDSIM_DATABASE_URL", url)
    return url


@pytest.fixture(scope="module")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture
def store(url, workspace):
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


def test_an_interrupted_migration_leaves_no_half_schema(url):
    create = op.create_table

    def stop_midway(name, *columns):
        if name == "stages":
            raise KeyboardInterrupt
        create(name, *columns)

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
    with store.writing() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(InputError, match="newer fedsim"):
        Workspace(workspace).run_ids()
    with store.reading() as session:
        assert session.scalar(text("SELECT version_num FROM alembic_version")) == "9999"
    assert store.run_ids() == ["one"]


def test_processes_that_meet_at_an_empty_database_build_it_once(url, workspace):
    create = "import sys; from server.store.workspace import *; Workspace().create(sys.argv[1], {})"
    processes = [start_python("-c", create, name) for name in "abc"]
    assert [process.communicate()[1] for process in processes] == [""] * 3
    assert sorted(Workspace(workspace).run_ids()) == ["a", "b", "c"]


def test_deleting_a_run_deletes_its_rows(store):
    Journal(store, "one").commit([Site(run_id="one", name="a", position=1, description={})])
    store.delete("one")
    with store.reading() as session:
        assert session.scalars(select(Site)).all() == []


def test_a_run_gives_the_same_result_in_either_database(
    url, simulate, federation, workspace, unbroken
):
    assert outcome(simulate(federation), workspace) == unbroken.outcome
    assert not (workspace / "fedsim.db").exists()


def back_to_the_first_schema(workspace):
    """Returns the turns that were stored."""
    turns = stored_turns(workspace)
    with Workspace(workspace).writing() as session:
        session.execute(text("DROP TABLE turns"))
        session.execute(text("DROP TABLE ledgers"))
        session.execute(text("DROP TABLE batches"))
        session.execute(text("UPDATE alembic_version SET version_num = '0001'"))
    return turns


def stored_turns(workspace):
    with Workspace(workspace).reading() as session:
        return sorted(map(tuple, session.execute(select(Turn.__table__))))


def test_runs_from_before_turns_were_stored_are_read_alike_and_resume(
    url, simulate, federation, workspace, unbroken
):
    joint = simulate(federation, {"train.epochs": 1}, method="fedavg")
    with pytest.MonkeyPatch.context() as patch:
        stop_at_commit(patch, 8)
        with pytest.raises(KeyboardInterrupt):
            simulate(federation)
    stopped = build_report(Workspace(workspace))
    turns = back_to_the_first_schema(workspace)
    for report in (joint, stopped):
        assert build_report(Workspace(workspace), report["run"]) == report
    assert outcome(fedsim.simulate(resume=True, device="cpu"), workspace) == unbroken.outcome
    assert (len(turns), stored_turns(workspace)) == (6, turns)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_a_releases_workspace_is_read_where_it_cannot_be_migrated(release, workspace):
    shutil.copytree(ROOT / "tests" / "releases" / release / "workspace", workspace)
    read_only = Workspace(workspace)
    with pytest.MonkeyPatch.context() as patch:  # Permissions would not stop root.

        def connect(path, honest=sqlite3.connect, **options):
            return honest(f"{Path(path).as_uri()}?mode=ro", uri=True, **options)

        patch.setattr("sqlite3.dbapi2.connect", connect)
        report = build_report(read_only)
        with pytest.raises(RunError, match="readonly"):
            read_only.update(report["run"], error=None)
    Workspace(workspace).update(report["run"], error=None)
    assert [site for _, _, site, _ in stored_turns(workspace)] == report["order"]
    assert build_report(Workspace(workspace)) == report


def test_a_file_that_is_no_database_is_explained(workspace):
    workspace.mkdir()
    (workspace / "fedsim.db").write_text("not a database" * 20)
    with pytest.raises(InputError, match="Cannot open the database"):
        Workspace(workspace).run_ids()


@pytest.fixture
def database(unbroken, workspace):
    return shutil.copytree(unbroken.workspace, workspace) / "fedsim.db"


def test_any_damaged_page_is_explained_or_harmless(database, command, unbroken):
    whole, refused = database.read_bytes(), 0
    for start in range(0, len(whole), 4096):
        database.write_bytes(whole[:start] + bytes(4096) + whole[start + 4096 :])
        if (result := command("report", "--json")).code:
            assert (result.code, "database" in result.err) == (2, True)
            refused += 1
        else:
            assert json.loads(result.out) == unbroken.report
    assert refused > len(whole) / 4096 / 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[: len(whole) // 2],
        lambda whole: whole[:8192] + b"\xff" * (len(whole) - 8192),
        lambda whole: whole.replace(b'"confusion"', b'"confusio\xff"'),
        lambda whole: whole.replace(b'"confusion"', b'"confusiom"'),
    ],
)
def test_every_command_explains_a_damaged_database(database, command, damage):
    database.write_bytes(damaged := damage(database.read_bytes()))
    for words in (["runs"], ["report"], ["export", "--to", "model"]):
        result = command(*words)
        assert (result.code, str(database) in result.err) == (2, True)
    assert database.read_bytes() == damaged


def test_no_run_starts_in_a_database_with_a_damaged_page(database, command, federation):
    with closing(sqlite3.connect(database)) as connection:
        page = connection.execute("SELECT rootpage FROM sqlite_master WHERE name = 'gaps'")
        start = 4096 * (page.fetchone()[0] - 1)
    with database.open("r+b") as file:
        file.seek(start)
        file.write(bytes(4096))
    result = command("run", "--data", federation)
    assert (result.code, "is damaged" in result.err) == (2, True)


def test_a_killed_run_is_told_from_a_live_one_without_writing(store, monkeypatch):
    def read_only(path, mode="r", *rest, honest=Path.open, **options):
        assert mode == "rb"
        return honest(path, mode, *rest, **options)

    def status():
        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", read_only)
            patch.setattr("server.store.workspace.FileLock", None)
            return store.status(store.load("one"))

    with store.claim("one"):
        assert status() == "running"
    assert status() == "interrupted"
    shutil.rmtree(store.run_folder("one"))
    assert status() == "interrupted"
    assert not store.run_folder("one").exists()


def test_a_run_is_not_called_deleted_while_its_files_lie_in_another_workspace(store, command):
    Journal(store, "one").commit([], {"model": b"weights"})
    refused = command("runs", "delete", "one", "--yes", "--workspace", "elsewhere")
    assert (refused.code, store.run_ids()) == (2, ["one"])
    assert command("runs", "delete", "one", "--yes").code == 0
    assert not store.run_folder("one").exists()


def test_a_database_that_is_down_is_explained_without_its_password(workspace, monkeypatch):
    url = f"postgresql://someone:hunter2@127.0.0.1:{free_port()}/runs"
    monkeypatch.setenv("FEDSIM_DATABASE_URL", url)
    with pytest.raises(InputError, match="Cannot open the database") as error:
        Workspace(workspace).run_ids()
    assert "hunter2" not in str(error.value)


def test_reading_creates_nothing(workspace):
    assert Workspace(workspace).run_ids() == []
    assert not workspace.exists()
