"""The page: each hospital's accuracy as hospitals join.

Names come from users' files, so they go only where Streamlit renders no Markdown.
"""

import streamlit as st

from dashboard.charts import accuracy_curves
from fedsim.errors import FedsimError
from server.reports import Report, build_report, list_runs
from server.store.workspace import Workspace
from server.terminal.wording import command_line

_METRICS = {
    "classification": {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy"},
    "segmentation": {"dice": "Dice", "false_alarm_rate": "False alarms"},
}
_BASELINES = {
    "classification": {"majority_accuracy": "Always answering the largest class"},
    "segmentation": {},
}
_EXPLANATIONS = {
    "classification": "Balanced accuracy is the mean sensitivity over the diagnoses. Grey area: "
    "what always answering the largest class scores at the hospitals that have joined.",
    "segmentation": "Dice is the overlap with the true outline, over the cases that have the "
    "structure. A false alarm is an outline drawn in a case that lacks it.",
}
_REFRESH_SECONDS = 5


def show(workspace: Workspace) -> None:
    st.set_page_config(page_title="fedsim", layout="wide")
    st.title("Accuracy at each hospital")
    st.caption("For research. Not for diagnosis.")
    try:
        runs = {run["run"]: run for run in reversed(list_runs(workspace))}
    except FedsimError as error:
        st.error("The workspace cannot be opened.")
        st.text(str(error))
        return
    if not runs:
        st.info("There is no run in this workspace yet. Start one, then reload this page:")
        st.code(command_line(workspace, "run"), language=None)
        return
    run_id = st.sidebar.selectbox("Run", list(runs), format_func=lambda run: _title(runs[run]))
    live = runs[run_id]["status"] == "running"

    @st.fragment(run_every=_REFRESH_SECONDS if live else None)
    def results() -> None:
        report = build_report(workspace, run_id)
        if live and report["status"] != "running":
            st.rerun()
        _status(report, workspace)
        if report["stages"]:
            _scores(report)

    results()


def _title(run: Report) -> str:
    if run["federation"] is None:
        return str(run["run"])
    return "{federation}, {method}, seed {seed} ({run})".format_map(run)


def _status(report: Report, workspace: Workspace) -> None:
    st.text(_title(report))
    if report["synthetic"]:
        st.warning("Synthetic data: these hospitals and their images are invented.")
    done = f"{len(report['stages'])} of {len(report['order'])} hospitals have taught the model"
    if report["status"] == "running":
        st.info(
            f"Running: {done}." if report["order"] else "Running: the images are being checked."
        )
    elif report["status"] != "finished":
        st.error(f"This run {'failed' if report['error'] else 'was stopped'}. To resume it:")
        st.code(command_line(workspace, "run", "--resume", report["run"]), language=None)
        if report["error"]:
            st.text(report["error"])


def _scores(report: Report) -> None:
    last, task = report["stages"][-1], report["task"]
    metrics, figures = _METRICS[task], _METRICS[task] | _BASELINES[task]
    for column, (key, title) in zip(st.columns(3), figures.items(), strict=False):
        score = last["pooled"][key]
        column.metric(title, "no such cases" if score is None else f"{score:.1%}")
    st.caption(f"Over {last['pooled']['n']} test cases at the hospitals that have joined.")
    metric = st.radio("Show", list(metrics), format_func=metrics.__getitem__, horizontal=True)
    st.altair_chart(accuracy_curves(report, metric, metrics[metric]), width="stretch")
    st.caption(
        f"{_EXPLANATIONS[task]} Dashed: before the hospital joined. "
        "A curve with few test cases is uncertain."
    )
    percent = st.column_config.NumberColumn(format="%.1f%%")
    rows = [
        {"Hospital": name, "Joined": report["sites"][name]["joined"], "Test cases": scores["n"]}
        | {title: scores[key] and 100 * scores[key] for key, title in figures.items()}
        for name, scores in last["sites"].items()
    ]
    st.dataframe(rows, hide_index=True, column_config=dict.fromkeys(figures.values(), percent))
