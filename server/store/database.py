"""Open the database, and bring its schema up to date before it is written to."""

import json
import sqlite3
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, inspect, text
from sqlalchemy.engine import ExceptionContext, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, IntegrityError

from fedsim.errors import InputError, RunError

SCHEMA = "0004"
"""The newest migration. Knowing it spares almost every command the import of Alembic."""
_READABLE = ("0001", "0002", "0003", SCHEMA)
"""`Workspace.load` reads these as they are, since a reader may have no right to migrate."""

MIGRATIONS = Path(__file__).parent / "migrations"

_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, None)
"""SQLite's codes. A missing table is a plain error, and text that is not UTF-8 has no code."""


def open_database(url: URL | str) -> Engine:
    try:
        read_json = partial(_read_json, make_url(url))
        engine = create_engine(url, poolclass=NullPool, json_deserializer=read_json)
    except (ArgumentError, ImportError, ValueError) as error:
        raise InputError(
            f"FEDSIM_DATABASE_URL cannot be used: {error}. Correct it, or install its driver."
        ) from error
    if engine.dialect.name == "sqlite":
        event.listen(engine, "connect", _configure_sqlite)
        event.listen(engine, "begin", _begin_sqlite)
    try:
        _migrate(engine, unless=_READABLE)
    except DBAPIError as error:
        raise InputError(
            f"Cannot open the database {engine.url}: {' '.join(str(error.orig).split())}. "
            "Check it, or name another with --workspace or FEDSIM_DATABASE_URL."
        ) from error
    except UnicodeDecodeError as error:
        raise damaged(engine.url, "its schema is no text") from error
    event.listen(engine, "handle_error", _explain)
    return engine


def damaged(database: object, cause: object) -> InputError:
    return InputError(
        f"The database {database} is damaged: {cause}. Restore it from a copy, or go on in "
        "another --workspace."
    )


def check_pages(engine: Engine) -> None:
    if engine.dialect.name == "sqlite":
        with engine.connect() as connection:
            if connection.scalar(text("PRAGMA quick_check(1)")) != "ok":
                raise damaged(engine.url, "some of its pages cannot be read")


def for_writing(engine: Engine) -> Engine:
    _migrate(engine, unless=(SCHEMA,))
    return engine.execution_options(writes=True)


def _explain(context: ExceptionContext) -> None:
    error, cause = context.sqlalchemy_exception, context.original_exception
    if not (context.engine and isinstance(error, DBAPIError)) or isinstance(error, IntegrityError):
        return
    # The message may go on to quote a whole row.
    url, reason = context.engine.url, " ".join(str(cause).split())[:200].partition(" with text")[0]
    code = getattr(cause, "sqlite_errorcode", None)
    if isinstance(cause, sqlite3.Error) and (code and code & 0xFF) in _DAMAGE:
        raise damaged(url, reason)
    raise RunError(f"The database {url} cannot be used: {reason}. Mend that, and try again.")


def _read_json(url: URL, stored: str | bytes) -> Any:
    try:
        return json.loads(stored)
    except (ValueError, TypeError) as error:
        raise damaged(url, "a record in it cannot be read") from error


def _configure_sqlite(connection: Any, _record: object) -> None:
    # Left to itself the driver runs DDL outside transactions, and a kill would leave half a schema.
    connection.isolation_level = None
    connection.execute("PRAGMA busy_timeout = 60000")
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA secure_delete = ON")  # Or deleted rows would stay in free pages.


def _begin_sqlite(connection: Connection) -> None:
    # A writer that took the lock late could not wait for it, and would fail beside another run.
    writes = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    return revision


def _migrate(engine: Engine, unless: tuple[str, ...]) -> None:
    with engine.connect() as connection:
        if _revision(connection) in unless:
            return
    from alembic import command
    from alembic.config import Config
    from alembic.script import ScriptDirectory

    config = Config()
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    with engine.execution_options(writes=True).begin() as connection:
        if engine.dialect.name == "postgresql":
            connection.execute(text("SELECT pg_advisory_xact_lock(hashtext('fedsim schema'))"))
        if (current := _revision(connection)) not in {None, *known}:
            raise InputError(
                f"The database {engine.url} has schema {current}, from a newer fedsim. "
                "Upgrade fedsim to open it."
            )
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
