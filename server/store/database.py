"""Open the database, and bring its schema up to date."""

from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, inspect, text
from sqlalchemy.exc import ArgumentError, DBAPIError

from fedsim.errors import InputError

SCHEMA = "0001"
"""The newest migration. Knowing it spares every reader the import of Alembic."""

MIGRATIONS = Path(__file__).parent / "migrations"


def open_database(url: URL | str) -> Engine:
    try:
        engine = create_engine(url, poolclass=NullPool)
    except (ArgumentError, ImportError, ValueError) as error:
        raise InputError(
            f"FEDSIM_DATABASE_URL cannot be used: {error}. Correct it, or install its driver."
        ) from error
    if engine.dialect.name == "sqlite":
        event.listen(engine, "connect", _configure_sqlite)
        event.listen(engine, "begin", _begin_sqlite)
    try:
        with engine.connect() as connection:
            current = _revision(connection)
        if current != SCHEMA:
            _migrate(engine)
    except DBAPIError as error:
        raise InputError(
            f"Cannot open the database {engine.url}: {' '.join(str(error.orig).split())}. "
            "Check it, or name another with --workspace or FEDSIM_DATABASE_URL."
        ) from error
    return engine


def for_writing(engine: Engine) -> Engine:
    return engine.execution_options(writes=True)


def _configure_sqlite(connection: Any, _record: object) -> None:
    # Left to itself the driver runs DDL outside transactions, and a kill would leave half a schema.
    connection.isolation_level = None
    connection.execute("PRAGMA busy_timeout = 60000")
    connection.execute("PRAGMA foreign_keys = ON")


def _begin_sqlite(connection: Connection) -> None:
    # A writer that took the lock late could not wait for it, and would fail beside another run.
    writes = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    return revision


def _migrate(engine: Engine) -> None:
    from alembic import command
    from alembic.config import Config
    from alembic.script import ScriptDirectory

    config = Config()
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    with for_writing(engine).begin() as connection:
        if engine.dialect.name == "postgresql":
            connection.execute(text("SELECT pg_advisory_xact_lock(hashtext('fedsim schema'))"))
        if (current := _revision(connection)) not in {None, *known}:
            raise InputError(
                f"The database {engine.url} has schema {current}, from a newer fedsim. "
                "Upgrade fedsim to open it."
            )
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
