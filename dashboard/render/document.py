"""What `fedsim report --html` does."""

import re
from collections.abc import Iterable, Iterator
from hashlib import file_digest, sha256
from itertools import chain
from pathlib import Path

from dashboard.blocks import Block
from dashboard.reading import has_returns
from dashboard.render.formats import TEMPLATES
from dashboard.runs import Runs
from dashboard.views import forgetting, hospital, inside, overview, sent, state
from dashboard.views.oversight import descent, drift, external
from dashboard.views.several import gains
from dashboard.views.study import paper
from fedsim.errors import InputError
from fedsim.io.files import write_atomically
from server.reporting.reports import Report
from server.reporting.wording import headline_of, is_guarded
from server.store import Workspace

_ENDINGS = (".html", ".htm")
# All of a full path but its last name. A folder's name may hold spaces, but ends no sentence.
_FOLDERS = re.compile(
    r"""(?<![\w/\\])(?:[A-Za-z]:)?[/\\]+(?=\S)(?:(?:(?!\. )[^/\\\n'"])*[^\s/\\][/\\])+"""
)


def write_report(workspace: Workspace, run_id: str | None, file: Path | None) -> Path:
    """By default to RUN.html. It replaces no file but an earlier report of the same run."""
    if run_id is not None and run_id.lower().endswith(_ENDINGS):
        raise InputError(f"'{run_id}' is not a run. Name the file with --to {run_id}.")
    run_id = workspace.find(run_id)
    file = (file or Path(f"{run_id}.html")).expanduser()
    if file.suffix.lower() not in _ENDINGS:
        raise InputError(f"{file} does not end in .html. Give --to a name that does.")
    try:
        if file.exists() and not _is_report_of(file, run_id):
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


def html_report(runs: Runs, run_id: str) -> bytes:
    report = runs.report(run_id, every_round=True)
    if report["error"]:  # The file is handed on, and an error may name this machine's folders.
        report = report | {"error": _FOLDERS.sub("", report["error"])}
    page = TEMPLATES.get_template("report.html").render(
        name=report["federation"] or run_id,
        byline=state.byline(report),
        head=chain(state.identity(report), state.caveats(report), state.unfinished(report)),
        parts=list(parts(runs, report)),
    )
    return _seal(run_id, sha256(page.encode()).hexdigest()) + page.encode()


def parts(runs: Runs, report: Report) -> Iterator[tuple[str, Iterable[Block]]]:
    if not report["stages"]:
        yield "What left each hospital", sent.account(report)
        return
    metric, gain = headline_of(report), runs.gain(report)
    curves = overview.curves(report, metric)
    each = chain(overview.by_hospital(report), gains.each_hospital(report, gain))
    yield "Overview", chain(overview.summary(report), curves, each)
    turns = chain(forgetting.turn_by_turn(report, metric), forgetting.since_joining(report))
    yield "Did it get worse?", chain(forgetting.summary(report), turns)
    # The file is handed on under this run's privacy statement, which must hold for all of it.
    if not is_guarded(report) and (watches := runs.watches(report["run"])):
        yield drift.TITLE, drift.watched(report, watches)
    if not is_guarded(report) and (validation := runs.validation(report["run"])):
        yield external.TITLE, external.validated(validation)
    if report["parent"] or has_returns(report):
        yield descent.TITLE, descent.history(report)
    yield paper.TITLE, paper.study(report)
    for name in (None, *report["order"]):
        yield name or hospital.TOGETHER, hospital.results(report, name, gain)
    yield "What left each hospital", sent.account(report)
    yield "Inside the model", inside.workings(report)


def _is_report_of(file: Path, run_id: str) -> bool:
    """Whether `html_report` made it, and nobody has edited it since."""
    if not file.is_file():
        return False
    with file.open("rb") as content:
        first = content.readline(256)
        return first == _seal(run_id, file_digest(content, sha256).hexdigest())


def _seal(run_id: str, digest: str) -> bytes:
    return f"<!-- fedsim report of run {run_id}, sha256 {digest} -->\n".encode()
