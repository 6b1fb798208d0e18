"""What `fedsim report --html` does."""

from base64 import b64encode
from collections.abc import Iterable, Iterator
from hashlib import file_digest, sha256
from itertools import chain
from pathlib import Path

import altair as alt
import vl_convert
from markupsafe import Markup

from dashboard.blocks import Block, Chart, Columns, Table
from dashboard.reading import main_metric
from dashboard.render.markup import markup, style
from dashboard.runs import Runs
from dashboard.views import forgetting, hospital, inside, overview, sent, state
from dashboard.wording import stamps
from fedsim.errors import InputError
from fedsim.io.files import write_atomically
from server.reporting.reports import Report
from server.store.workspace import Workspace

_WIDTH = 900
_THEME = {
    "font": "Liberation Sans, Arial, sans-serif",
    "view": {"stroke": None},
    "axis": {"labelFontSize": 12, "titleFontSize": 13, "titleFontWeight": 400, "domain": False},
    "axisBand": {"ticks": False, "labelPadding": 6},
    "legend": {"labelFontSize": 12, "titleFontSize": 12, "titleFontWeight": 400},
}
_PAGE = Markup("""<!doctype html>
<html lang="en" style="--footer: '{footer}'"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>{style}</head>
<body><h1>{title}</h1><header>{head}</header><nav>{links}</nav>{sections}</body></html>
""")


def html_report(runs: Runs, run_id: str) -> bytes:
    page = _page(runs, run_id)
    return _seal(run_id, sha256(page).hexdigest()) + page


def is_report_of(file: Path, run_id: str) -> bool:
    """Whether `html_report` made it, and nobody has edited it since."""
    if not file.is_file():
        return False
    with file.open("rb") as content:
        first = content.readline(256)
        return first == _seal(run_id, file_digest(content, sha256).hexdigest())


def _seal(run_id: str, digest: str) -> bytes:
    return f"<!-- fedsim report of run {run_id}, sha256 {digest} -->\n".encode()


def _page(runs: Runs, run_id: str) -> bytes:
    report = runs.report(run_id, every_round=True)
    sections = list(enumerate(parts(runs, report)))
    link, section = (
        Markup('<a href="#part-{}">{}</a> '),
        Markup('<section id="part-{}"><h1>{}</h1>{}</section>\n'),
    )
    return _PAGE.format(
        footer=" ".join(stamps(state.byline(report))),
        title=f"{report['federation'] or run_id}: results",
        style=style("blocks.css", "document.css"),
        head=_html(chain(state.identity(report), state.caveats(report), state.unfinished(report))),
        links=Markup().join(link.format(number, title) for number, (title, _) in sections),
        sections=Markup().join(
            section.format(number, title, _html(blocks)) for number, (title, blocks) in sections
        ),
    ).encode()


def parts(runs: Runs, report: Report) -> Iterator[tuple[str, Iterable[Block]]]:
    if not report["stages"]:
        yield "What left each hospital", sent.account(report)
        return
    metric, gain = main_metric(report), runs.gain(report)
    curves = overview.curves(report, metric)
    yield "Overview", chain(overview.summary(report), curves, overview.by_hospital(report))
    turns = chain(forgetting.turn_by_turn(report, metric), forgetting.since_joining(report))
    yield "Did it get worse?", chain(forgetting.summary(report), turns)
    for name in (None, *report["order"]):
        yield name or hospital.TOGETHER, hospital.results(report, name, gain)
    yield "What left each hospital", sent.account(report)
    yield "Inside the model", inside.workings(report)


def _html(blocks: Iterable[Block], width: int = _WIDTH) -> Markup:
    return Markup("\n").join(_block(block, width) for block in blocks)


def _block(block: Block, width: int) -> Markup:
    match block:
        case Chart():
            picture = b64encode(_svg(block, width).encode()).decode()
            figure = Markup('<figure><img alt="{}" src="data:image/svg+xml;base64,{}"></figure>')
            return figure.format(block.description, picture)
        case Columns(columns):
            inner = (_html(column, width // len(columns)) for column in columns)
            cells = Markup().join(Markup("<div>{}</div>").format(html) for html in inner)
            return Markup('<div class="fs-columns">{}</div>').format(cells)
        case Table(shown=False):
            return Markup()
        case _:
            return markup(block)


def _svg(block: Chart, width: int) -> str:
    with alt.data_transformers.enable("default", max_rows=None):
        spec = block.chart.to_dict(validate=False) | {"config": _THEME}
    if "facet" not in spec:
        spec = {"width": width, "autosize": {"type": "fit", "contains": "padding"}} | spec
    return vl_convert.vegalite_to_svg(spec, allowed_base_urls=[])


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
