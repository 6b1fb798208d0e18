"""What every page has: the menu, the choice of run, its state, and the watch for news."""

from functools import partial

import streamlit as st

from dashboard.blocks import Byline, Notice
from dashboard.render.document import html_report
from dashboard.render.formats import TEMPLATES
from dashboard.runs import Entry, Following, Runs
from dashboard.screen.elements import SHOWN, address, draw, go, offer
from dashboard.screen.pages import PAGES, Page
from dashboard.views import state
from dashboard.wording import WORSE
from fedsim.errors import FedsimError
from fedsim.methods.registry import method_name
from server.reporting.reports import Report
from server.store import Workspace

_WATCH_SECONDS = 3
_STATES = {"running": "running", "failed": "failed", "interrupted": "stopped"}


def show(workspace: Workspace) -> None:
    # An emoji, because for one of its own icons Streamlit would call a font server.
    st.set_page_config(page_icon="\N{HOSPITAL}", layout="wide")
    st.html(TEMPLATES.get_template("screen.html").render())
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
        links.page_link(page, query_params=address())


def _page(workspace: Workspace, page: Page) -> None:
    st.title(page.title, anchor=False)
    try:
        runs = Runs(workspace)
        run_id = _follow(runs)
        if run_id in runs.entries:
            _run(runs, run_id, page)
            return
        if run_id is None:
            draw([Byline(), *state.no_runs(workspace)])
        else:
            # Showing another run in its place would pass for the results that were shared.
            draw([Byline(), Notice("warning", f"This workspace has no run '{run_id}'.")])
            if latest := runs.default():
                st.button("Show the latest run", on_click=go, args=("run", latest))
        _watch(runs, None, page)
    except FedsimError as error:
        draw([Byline(), Notice("error", str(error))])


def _follow(runs: Runs) -> str | None:
    following: Following = st.session_state.setdefault("following", Following(set(runs.entries)))
    asked = st.query_params.get("run")
    run_id = st.session_state[SHOWN] = following.pick(runs, asked)
    if asked not in (None, run_id):
        del st.query_params["run"]
    if following.refused:
        draw(state.refused(following.refused))
    for new in following.news(runs)[:1]:
        draw([Notice("info", f"There is a new run: {_title(runs.entries[new])}.")])
        with st.container(horizontal=True):
            st.button("Show it", on_click=go, args=("run", new))
            st.button("Dismiss", on_click=following.known.update, args=(runs.entries,))
    return run_id


def _run(runs: Runs, run_id: str, page: Page) -> None:
    with st.sidebar:
        st.divider()
        offer("run", "Run", {run: _title(entry) for run, entry in runs.entries.items()}, run_id)
        report = runs.report(run_id, every_round=page.counts_rounds)
        st.download_button(
            "Download the report",
            lambda: html_report(Runs(runs.workspace), run_id),
            file_name=f"{run_id}.html",
            mime="text/html",
            on_click="ignore",
            icon=":material/print:",
            help="One file with every hospital's results, to print or pass on.",
            disabled=not report["stages"],
        )
    with st.container(key=f"state-{report['status']}"):
        draw(state.identity(report))
        worse = [child.run for child in runs.children(run_id) if child.worse]
        draw(state.passed_over([] if report["worse"] else worse))
        _watch(runs, report, page)
        draw(state.caveats(report) if page.has_scores else [])
    if report["stages"] or page.counts_rounds:
        page.show(runs, report)


@st.fragment(run_every=_WATCH_SECONDS)
def _watch(shown: Runs, report: Report | None, page: Page) -> None:
    """Only this part is redrawn by the clock. The page follows when there is news."""
    try:
        now = Runs(shown.workspace)
    except FedsimError:
        st.rerun()
    if now.entries != shown.entries or (page.counts_rounds and now.steps != shown.steps):
        st.rerun()
    if report and report["status"] == "running":
        draw(state.progress(report, now.latest_round(report["run"])))
    elif report:
        draw(state.ending(report, now.workspace))


def _title(entry: Entry) -> str:
    """The id comes first, as it alone tells two runs apart where the title is cut."""
    facts = [entry.run, WORSE.lower() * entry.worse, _STATES.get(entry.status)]
    if settings := entry.settings:
        split = settings["split"]
        fold = f"fold {split['fold']} of {split['folds']}" if split.get("folds") else None
        facts += [method_name(settings["method"]), f"seed {settings['seed']}", fold]
        if epsilon := settings.get("privacy", {}).get("epsilon"):
            facts.append(f"epsilon {epsilon:g}")
    return ", ".join(filter(None, [*facts, entry.federation]))
