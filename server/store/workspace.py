"""A folder of runs: find them, start them, and make sure that one process at a time drives each."""

import logging
import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout, lock_descriptor, unlock_descriptor
from sqlalchemy import URL, Engine, delete, inspect, select, update
from sqlalchemy.exc import NoResultFound
from sqlalchemy.orm import Session, selectinload
from sqlalchemy.orm.attributes import set_committed_value

import fedsim
from fedsim.errors import InputError, suggest
from fedsim.io.files import remove
from server.store.database import check_pages, damaged, for_writing, open_database
from server.store.tables import Artefact, Run, Status, Turn


def new_run_id() -> str:
    """Unique beyond one workspace, because sites file their state under it."""
    return f"{datetime.now(UTC):%Y%m%d}-{secrets.token_hex(4)}"


def new_run(run_id: str, options: dict[str, Any]) -> Run:
    return Run(
        id=run_id,
        created=datetime.now(UTC),
        version=fedsim.__version__,
        status="running",
        options=options,
        settings={},
        federation={},
    )


def _turns_of_schema_1(run: Run) -> list[Turn]:
    """What migration 0002 would store. An older fedsim may also still be writing runs after it."""
    joint = run.settings.get("schedule") == "joint"
    return [
        Turn(run_id=run.id, stage=1 if joint else site.position, site=site.name, joint=joint)
        for site in run.sites
    ]


def sweep(folder: Path, kept: Collection[str]) -> None:
    """Remove a folder's other files of tensors, whole or half written."""
    for file in (*folder.glob("*.safetensors"), *folder.glob(".*.partial")):
        if file.name not in kept:
            remove(file)


class Workspace:
    """Reading one that does not exist finds no runs and creates nothing."""

    def __init__(self, folder: Path | None = None) -> None:
        chosen = folder or os.environ.get("FEDSIM_WORKSPACE") or "fedsim-runs"
        self.folder = Path(chosen).expanduser().resolve()
        self._url = os.environ.get("FEDSIM_DATABASE_URL")
        self._file = self.folder / "fedsim.db"
        if self.folder.is_file():
            raise InputError(f"The workspace {self.folder} is a file. Give --workspace a folder.")

    def run_ids(self) -> list[str]:
        """Oldest first."""
        if not (self._url or self._file.exists()):
            return []
        with self.reading() as session:
            return list(session.scalars(select(Run.id).order_by(Run.created, Run.id)))

    def settings_of_runs(self) -> dict[str, dict[str, Any]]:
        """By run id, oldest first."""
        if not self.run_ids():
            return {}
        with self.reading() as session:
            rows = session.execute(select(Run.id, Run.settings).order_by(Run.created, Run.id))
            return {row.id: row.settings for row in rows}

    def children(self, run_id: str) -> list[str]:
        """The runs that were made of this one."""
        with self.reading() as session:
            return list(session.scalars(select(Run.id).where(Run.parent == run_id)))

    def find(self, run_id: str | None) -> str:
        """`run_id` if there is such a run, or without one the latest."""
        known = self.run_ids()
        if not known:
            raise InputError(
                f"There is no run in {self.folder}. Start one with 'fedsim run', "
                "or name another folder with --workspace."
            )
        if run_id is not None and run_id not in known:
            hint = suggest(run_id, known[-10:])
            raise InputError(f"There is no run '{run_id}' in {self.folder}. {hint}")
        return run_id or [*known, *self._asked_for()][-1]

    def _asked_for(self) -> list[str]:
        """Oldest first, without the runs that an external validation made for itself."""
        with self.reading() as session:
            query = select(Run.id, Run.parent, Run.federation).order_by(Run.created, Run.id)
            rows = session.execute(query)
            return [row.id for row in rows if row.parent or not row.federation.get("validation")]

    def load(self, run_id: str) -> Run:
        """The run with its sites, turns, rounds, stages, metrics, gaps and ledgers."""
        children = [Run.sites, Run.rounds, Run.stages, Run.metrics, Run.gaps]
        with self.reading() as session:
            held = inspect(session.connection()).get_table_names()
            newer = (Run.turns, Run.ledgers, Run.batches)
            children += [each for each in newer if each.key in held]
            try:
                run = session.get_one(Run, run_id, options=[*map(selectinload, children)])
            except NoResultFound:
                raise InputError(
                    f"Run {run_id} is not in {self.folder}: it was just deleted, or the database "
                    "is damaged. See 'fedsim runs'."
                ) from None
            except (ValueError, TypeError) as error:  # A date or a key that is none.
                raise self.damaged(run_id) from error
        for each in (each for each in newer if each.key not in held):
            set_committed_value(run, each.key, [])
        if not run.turns:
            set_committed_value(run, "turns", _turns_of_schema_1(run))
        return run

    def damaged(self, run_id: str) -> InputError:
        return damaged(self._engine.url, f"the record of run {run_id} makes no sense")

    def offered(self) -> str:
        """The latest run; but in place of one that an update made worse, the one it came from."""
        run, known = self.load(self.find(None)), self.run_ids()
        while run.is_worse and run.parent in known:
            run = self.load(str(run.parent))
        return run.id

    def load_finished(self, run_id: str | None) -> Run:
        """As `load`, by default the `offered` run. One that has no final model is refused."""
        run = self.load(self.offered() if run_id is None else self.find(run_id))
        if run_id is None and (latest := self.find(None)) != run.id:
            logging.getLogger(__name__).warning(
                "Taking run %s, as the update made the latest one worse. To take that, name it: %s",
                *(run.id, latest),
            )
        if run_id is None and run.is_worse:
            logging.getLogger(__name__).warning(
                "An update made run %s worse. It is taken, as its parent was deleted.", run.id
            )
        if (status := self.status(run)) != "finished":
            fix = "Wait for it" if status == "running" else f"Give 'fedsim run' --resume {run.id}"
            raise InputError(
                f"Run {run.id} has not finished (it is {status}), so it has no final model. "
                f"{fix}, or name another run."
            )
        return run

    def status(self, run: Run) -> Status:
        """A killed process cannot record its end, but it lets go of the run's lock."""
        if run.status != "running":
            return run.status
        if self._is_claimed(run.id):
            return "running"
        with self.reading() as session:  # It may have ended since it was read.
            status = session.scalar(select(Run.status).where(Run.id == run.id)) or run.status
        return "interrupted" if status == "running" else status

    @contextmanager
    def claim(self, run_id: str) -> Iterator[None]:
        """Be the one process that drives this run. Nothing is added to a damaged database."""
        if self._file.exists():
            check_pages(self._engine)
        try:
            # For its owner alone: the sites' sums are not anonymous.
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Readers hold the lock for an instant, to see whether it is free.
            held = FileLock(self._lock_file(run_id)).acquire(timeout=2)
        except Timeout:
            raise InputError(
                f"Run {run_id} is going on in another process. Wait for it, or stop it first."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write to the workspace {self.folder}: {error.strerror}. "
                "Name another with --workspace."
            ) from error
        with held:
            yield

    def create(self, run_id: str, options: dict[str, Any]) -> None:
        with self.writing() as session:
            session.add(new_run(run_id, options))

    def update(self, run_id: str, **columns: object) -> None:
        with self.writing() as session:
            session.execute(update(Run).where(Run.id == run_id).values(columns))

    def delete(self, run_id: str) -> None:
        """The tensors go first: a run that is left on record can be deleted again."""
        sweep(self.run_folder(run_id), kept=())
        with self.writing() as session:
            session.execute(delete(Run).where(Run.id == run_id))
        shutil.rmtree(self.run_folder(run_id), ignore_errors=True)  # Windows keeps a held lock.

    def has_files_elsewhere(self, run_id: str) -> bool:
        """Workspaces can share a database, and each keeps the files of its own runs."""
        with self.reading() as session:
            any_file = session.scalar(select(Artefact.file).where(Artefact.run_id == run_id))
        return bool(self._url and any_file) and not self.run_folder(run_id).exists()

    def run_folder(self, run_id: str) -> Path:
        return self.folder / "runs" / run_id

    def reading(self) -> Session:
        return Session(self._engine)

    @contextmanager
    def writing(self) -> Iterator[Session]:
        """One transaction."""
        with Session(self._writer) as session, session.begin():
            yield session

    @cached_property
    def _engine(self) -> Engine:
        emptied = not self._url and self._file.exists() and not self._file.stat().st_size
        if emptied and any(self.folder.glob("runs/*/*.safetensors")):
            raise damaged(self._file, "it is empty, although the workspace holds runs")
        return open_database(self._url or URL.create("sqlite", database=str(self._file)))

    @cached_property
    def _writer(self) -> Engine:
        return for_writing(self._engine)

    def _lock_file(self, run_id: str) -> Path:
        return self.run_folder(run_id) / "lock"

    def _is_claimed(self, run_id: str) -> bool:
        """Writes nothing, so that it also works in a workspace that we may only read."""
        try:
            with self._lock_file(run_id).open("rb") as file:
                if free := lock_descriptor(file.fileno(), blocking=False):
                    unlock_descriptor(file.fileno())
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return not free
