"""One run's record. Each step is one transaction, so a kill leaves it whole or absent."""

import hashlib
from collections.abc import Iterable, Mapping

from sqlalchemy import delete, select

from fedsim.errors import RunError
from fedsim.io.files import write_atomically
from server.store.tables import Artefact, OfRun, Round, Run
from server.store.workspace import Workspace


class Journal:
    def __init__(self, workspace: Workspace, run_id: str) -> None:
        self.workspace, self.run_id = workspace, run_id
        self._folder = workspace.run_folder(run_id)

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
            for row in rows:
                session.add(row)
                session.flush()  # In the order given, so that a run comes before its rows.
            for artefact in written:
                session.merge(artefact)
            kept = set(session.scalars(select(Artefact.file).filter_by(run_id=self.run_id)))
        if written:
            self.workspace.sweep(self.run_id, kept)

    def read(self, name: str) -> bytes:
        with self.workspace.reading() as session:
            artefact = session.get_one(Artefact, {"run_id": self.run_id, "name": name})
        path = self._folder / artefact.file
        content = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(content).hexdigest() != artefact.sha256:
            raise RunError(f"{path} is missing or damaged. Restore it, or start a new run.")
        return content

    def forget_rounds(self, stage: int) -> None:
        with self.workspace.writing() as session:
            session.execute(delete(Round).where(Round.run_id == self.run_id, Round.stage == stage))

    def _write(self, name: str, content: bytes) -> Artefact:
        digest = hashlib.sha256(content).hexdigest()
        file = f"{name}-{digest[:12]}.safetensors"
        write_atomically(self._folder / file, content)
        return Artefact(run_id=self.run_id, name=name, file=file, sha256=digest)
