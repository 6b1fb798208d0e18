"""One run's record. Each step is one transaction, so a kill leaves it whole or absent."""

import hashlib
import os
from collections.abc import Collection, Iterable, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import delete, select, true, update

from fedsim.errors import RunError
from fedsim.io.files import write_atomically
from server.store.tables import Artefact, Batch, Metric, OfRun, Round, Run, Stage, Turn
from server.store.workspace import Workspace, sweep

MODEL = "model"
"""The one artefact that is always in the workspace. The others are the sites' statistics."""


class Forgotten(NamedTuple):
    trained: Collection[int]
    """The stages whose rounds go."""
    artefacts: Collection[str]
    calibrated_from: int
    """The first stage whose calibration and tests go. With any, the model goes too."""
    tested: Collection[str]
    """The sites whose tests go, at every stage."""


class Journal:
    def __init__(self, workspace: Workspace, run_id: str, vault: Path | None = None) -> None:
        """`vault` is a folder outside the workspace for the statistics. They are read from both."""
        self.workspace, self.run_id, self.vault = workspace, run_id, vault
        self._folder = workspace.run_folder(run_id)
        self._folders = [self._folder, vault] if vault else [self._folder]

    def load(self) -> Run:
        return self.workspace.load(self.run_id)

    def commit(
        self, rows: Iterable[OfRun | Run], artefacts: Mapping[str, bytes] | None = None
    ) -> None:
        """Add rows, and put new content under the names of artefacts.

        Files are named for their content and written first. The old file goes only once the
        database has stopped pointing at it.
        """
        written = [self._write(name, content) for name, content in (artefacts or {}).items()]
        with self.workspace.writing() as session:
            for _, alike in groupby(rows, type):
                session.add_all(alike)
                session.flush()  # In the order given, so that a run comes before its rows.
            for artefact in written:
                session.merge(artefact)
            kept = set(session.scalars(select(Artefact.file).filter_by(run_id=self.run_id)))
        for folder in self._folders if written else ():
            sweep(folder, kept)

    def revise(self, row: OfRun) -> None:
        """Put a row in the place of any that has its key."""
        with self.workspace.writing() as session:
            session.merge(row)

    def read(self, name: str) -> bytes:
        with self.workspace.reading() as session:
            artefact = session.get_one(Artefact, {"run_id": self.run_id, "name": name})
        found = self._find(artefact.file)
        content = found.read_bytes() if found else b""
        if hashlib.sha256(content).hexdigest() != artefact.sha256:
            path = found or self._home(name) / artefact.file
            raise RunError(f"{path} is missing or damaged. Restore it, or start a new run.")
        return content

    def statistics(self) -> dict[str, bool]:
        """The names of all artefacts but the model, and whether each one's file is there."""
        with self.workspace.reading() as session:
            rows = session.scalars(select(Artefact).filter_by(run_id=self.run_id)).all()
        return {row.name: bool(self._find(row.file)) for row in rows if row.name != MODEL}

    def missing(self) -> set[str]:
        return {name for name, is_there in self.statistics().items() if not is_there}

    def reopen(self, stage: int) -> None:
        """Forget a stage's rounds, and every calibration and test that has built on them."""
        with self.workspace.writing() as session:
            own = self.run_id
            session.execute(delete(Round).where(Round.run_id == own, Round.stage == stage))
            session.execute(delete(Stage).where(Stage.run_id == own, Stage.number >= stage))
            session.execute(delete(Metric).where(Metric.run_id == own, Metric.stage >= stage))

    def rewrite(
        self, forgotten: Forgotten, rows: Iterable[OfRun], change: dict[str, Any] | None
    ) -> None:
        """Forget, and put `rows` in place of all turns and of the sites among them."""
        own, first = self.run_id, forgotten.calibrated_from
        with self.workspace.writing() as session:
            undone = session.scalar(select(Stage).where(Stage.run_id == own, Stage.number >= first))
            names = [*forgotten.artefacts, *[MODEL] * bool(undone)]
            for table, condition in (
                (Turn, true()),
                (Batch, true()),
                (Round, Round.stage.in_(forgotten.trained)),
                (Artefact, Artefact.name.in_(names)),
                (Stage, Stage.number >= first),
                (Metric, (Metric.stage >= first) | Metric.site.in_(forgotten.tested)),
            ):
                session.execute(delete(table).filter_by(run_id=own).where(condition))
            for row in rows:
                session.merge(row)
            session.execute(update(Run).filter_by(id=own).values(change=change))
            kept = set(session.scalars(select(Artefact.file).filter_by(run_id=own)))
        for folder in self._folders:
            sweep(folder, kept)

    def holds(self, name: str) -> bool:
        with self.workspace.reading() as session:
            return bool(session.get(Artefact, {"run_id": self.run_id, "name": name}))

    def forget_rounds(self, stage: int) -> None:
        with self.workspace.writing() as session:
            session.execute(delete(Round).where(Round.run_id == self.run_id, Round.stage == stage))

    def _home(self, name: str) -> Path:
        return self.vault if self.vault and name != MODEL else self._folder

    def _find(self, file: str) -> Path | None:
        # Unlike Path.is_file, this does not raise in another user's cache.
        return next(filter(os.path.isfile, (folder / file for folder in self._folders)), None)

    def _write(self, name: str, content: bytes) -> Artefact:
        digest = hashlib.sha256(content).hexdigest()
        file = f"{name}-{digest[:12]}.safetensors"
        write_atomically(self._home(name) / file, content)
        return Artefact(run_id=self.run_id, name=name, file=file, sha256=digest)
