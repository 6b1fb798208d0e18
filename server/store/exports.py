"""Where a workspace's models were exported to, so that an erasure can name them."""

from pathlib import Path

from pydantic import BaseModel

from fedsim.fingerprints import fingerprint
from fedsim.io.files import write_atomically
from server.store.workspace import Workspace


class Exported(BaseModel):
    """It outlasts its run, as the export does."""

    folder: Path
    run: str
    sites: list[str]


def note_export(workspace: Workspace, export: Exported) -> None:
    """In place of any earlier one to that folder."""
    file = workspace.folder / "exports" / f"{fingerprint(str(export.folder))[:32]}.json"
    write_atomically(file, export.model_dump_json().encode())


def exports_of(workspace: Workspace) -> list[Exported]:
    files = (workspace.folder / "exports").glob("*.json")
    found = (Exported.model_validate_json(file.read_bytes()) for file in files)
    return sorted(found, key=lambda each: each.folder)
