"""What `fedsim report --html` does."""

from pathlib import Path

from dashboard.document import html_report, is_report_of
from dashboard.runs import Runs
from fedsim.errors import InputError
from fedsim.files import write_atomically
from server.store.workspace import Workspace

_ENDINGS = (".html", ".htm")


def write_report(workspace: Workspace, run_id: str | None, file: Path | None) -> Path:
    """By default to RUN.html. It replaces no file but an earlier report of the same run."""
    if run_id is not None and run_id.lower().endswith(_ENDINGS):
        raise InputError(f"'{run_id}' is not a run. Name the file with --to {run_id}.")
    run_id = workspace.find(run_id)
    file = (file or Path(f"{run_id}.html")).expanduser()
    if file.suffix.lower() not in _ENDINGS:
        raise InputError(f"{file} does not end in .html. Give --to a name that does.")
    try:
        if file.exists() and not is_report_of(file, run_id):
            raise InputError(
                f"{file} exists, and is not a report of run {run_id} as fedsim wrote it. "
                "Give --to another name, or remove that file."
            )
        write_atomically(file, html_report(Runs(workspace), run_id))
    except OSError as error:
        raise InputError(
            f"Cannot write {file}: {error.strerror}. Give --to another place."
        ) from error
    return file
