"""The workspace: a database of runs, and their tensors as files. Nothing here imports torch."""

from server.store.journal import MODEL, Forgotten, Journal
from server.store.workspace import Workspace, new_run, new_run_id

__all__ = [
    "MODEL",
    "Forgotten",
    "Journal",
    "Workspace",
    "exports",
    "new_run",
    "new_run_id",
    "tables",
]
