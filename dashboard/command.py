"""What `fedsim report --html` does."""

from pathlib import Path

from dashboard.document import html_report
from dashboard.runs import Runs
from fedsim.errors import InputError
from fedsim.files import write_atomically
from server.store.workspace import Workspace

_ENDINGS = (".html", ".htm")


def write_report(workspace: Workspace, run_id: str | None, file: Path | None) -> Path:
    """By default to RUN.html. The ending is checked so that a slip overwrites no other file."""
    if run_id is not None and run_id.lower().endswith(_ENDINGS):
        raise InputError(f"'{run_id}' is not a run. Name the file with --to {run_id}.")
    run_id = workspace.find(run_id)
    file = (file or Path(f"{run_id}.html")).expanduser()
    if file.suffix.lower() not in _ENDINGS:
        raise InputError(f"{file} does not end in .html. Give --to a name that does.")
    content = html_report(Runs(workspace), run_id)
    try:
        write_atomically(file, content)
    except OSError as error:
        raise InputError(
            f"Cannot write {file}: {error.strerror}. Give --to another place."
        ) from error
    return file
