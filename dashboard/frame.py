"""What every page has: the menu, the choice of run, its state, and the watch for news."""

from functools import partial

import streamlit as st

from dashboard.address import choose
from dashboard.blocks import Byline, Notice
from dashboard.document import html_report
from dashboard.markup import style
from dashboard.pages import PAGES, Page
from dashboard.runs import Entry, Runs
from dashboard.screen import draw
from dashboard.views import state
from fedsim.errors import FedsimError
from fedsim.methods import method_name
from server.reports import Report
from server.store.workspace import Workspace

_WATCH_SECONDS = 3
_STATES = {"running": "running", "failed": "failed", "interrupted": "stopped"}


def show(workspace: Workspace) -> None:
    # An emoji, because for one of its own icons Streamlit would call a font server.
    st.set_page_config(page_icon="\N{HOSPITAL}", layout="wide")
    st.html(str(style("blocks.css", "screen.css")))
    menu = [
        st.Page(
            partial(_page, workspace, page),
            title=page.title,
            icon=f":material/{page.icon}:",
            url_path=page.path,
            default=page is PAGES[0],
        )
        for page in PAGES
    ]
    current = st.navigation(menu, position="hidden")
    links = st.sidebar.container(gap="xxsmall")
    current.run()
    # Streamlit's own menu would drop the run and the hospital from the address.
    for page in menu:
        links.page_link(page, query_params=st.query_params.to_dict())


def _page(workspace: Workspace, page: Page) -> None:
    st.title(page.title, anchor=False)
    try:
        runs = Runs(workspace)
        if runs.entries:
            _run(runs, page)
        else:
            draw([Byline(), *state.no_runs(workspace)])
            _watch(runs, None)
    except FedsimError as error:
        draw([Byline(), Notice("error", str(error))])


def _run(runs: Runs, page: Page) -> None:
    asked = st.query_params.get("run")
    if asked is not None and asked not in runs.entries:
        # Showing another run in its place would pass for the results that were shared.
        draw([Byline(), Notice("warning", f"This workspace has no run '{asked}'.")])
        st.button("Show the latest run", on_click=st.query_params.clear)
        return
    with st.sidebar:
        st.divider()
        run_id = choose("run", "Run", {run: _title(entry) for run, entry in runs.entries.items()})
        report = runs.report(run_id)
        st.download_button(
            "Download the report",
            partial(html_report, runs, run_id),
            file_name=f"{run_id}.html",
            mime="text/html",
            on_click="ignore",
            icon=":material/print:",
            help="One file with every hospital's results, to print or pass on.",
            disabled=not report["stages"],
        )
    with st.container(key=f"state-{report['status']}"):
        draw(state.identity(report))
        _watch(runs, report)
        draw(state.caveats(report) if page.has_scores else [])
    if report["stages"]:
        page.show(runs, report)


@st.fragment(run_every=_WATCH_SECONDS)
def _watch(shown: Runs, report: Report | None) -> None:
    """Only this part is redrawn by the clock. The page follows when there is news."""
    try:
        now = Runs(shown.workspace)
    except FedsimError:
        st.rerun()
    if now.entries != shown.entries:
        st.rerun()
    if report and report["status"] == "running":
        draw(state.progress(report, now.latest_round(report["run"])))
    elif report:
        draw(state.ending(report, now.workspace))


def _title(entry: Entry) -> str:
    if not entry.settings:
        return entry.run
    facts = [
        method_name(entry.settings["method"]),
        f"seed {entry.settings['seed']}",
        entry.federation,
    ]
    return ", ".join(filter(None, [_STATES.get(entry.status), *facts, entry.run]))
