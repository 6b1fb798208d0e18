"""The pages: which blocks each shows, and the choices between them."""

from collections.abc import Callable
from dataclasses import dataclass

import streamlit as st

from dashboard.address import choose
from dashboard.runs import Runs
from dashboard.screen import draw
from dashboard.trial import try_an_image
from dashboard.views import comparison, forgetting, hospital, inside, overview, sent
from dashboard.wording import METRICS, TITLES, method_title
from server.reports import Report

_TOGETHER = "*"


@dataclass(frozen=True)
class Page:
    path: str
    title: str
    icon: str
    show: Callable[[Runs, Report], None]
    has_scores: bool = True


def _overview(_runs: Runs, report: Report) -> None:
    draw(overview.summary(report), report["run"])
    draw(overview.curves(report, _metric(report)), report["run"])
    draw(overview.by_hospital(report), report["run"])


def _hospital(runs: Runs, report: Report) -> None:
    names = {name: name for name in report["order"]}
    chosen = choose("hospital", "Hospital", names | {_TOGETHER: hospital.TOGETHER}, width=400)
    blocks = hospital.results(report, names.get(chosen), runs.against_alone(report))
    draw(blocks, report["run"])


def _forgetting(_runs: Runs, report: Report) -> None:
    draw(forgetting.summary(report), report["run"])
    draw(forgetting.turn_by_turn(report, _metric(report)), report["run"])
    draw(forgetting.since_joining(report), report["run"])


def _comparison(runs: Runs, report: Report) -> None:
    others = [run for run in runs.finished() if run["task"] == report["task"]]
    if any(run["federation"] != report["federation"] for run in others):
        scopes = {"same": "Runs on this data set", "all": "All runs"}
        if _switch("scope", "Which runs", scopes) == "same":
            others = [run for run in others if run["federation"] == report["federation"]]
    draw(comparison.side_by_side(report, others, runs.workspace), report["run"])
    titles = {
        run["run"]: f"{method_title(run['method'])}, seed {run['seed']}, {run['run']}"
        for run in reversed(others)
        if run["run"] != report["run"] and run["fingerprints"] == report["fingerprints"]
    }
    if titles and report["status"] == "finished":
        draw([comparison.PAIRED])
        other = choose("against", "The other run", titles, width=500)
        draw(comparison.paired(report, runs.against(report["run"], other)), report["run"])


def _inside(_runs: Runs, report: Report) -> None:
    draw(inside.workings(report), report["run"])


def _sent(_runs: Runs, report: Report) -> None:
    draw(sent.account(report), report["run"])


def _metric(report: Report) -> str:
    titles = {metric: TITLES[metric] for metric in METRICS[report["task"]]}
    return _switch("metric", "Score", titles)


def _switch(name: str, label: str, titles: dict[str, str]) -> str:
    return choose(name, label, titles, st.radio, horizontal=True, label_visibility="collapsed")


PAGES = (
    Page("overview", "Overview", "monitoring", _overview),
    Page("hospital", "My hospital", "local_hospital", _hospital),
    Page("forgetting", "Did it get worse?", "history", _forgetting),
    Page("compare", "Compare runs", "compare_arrows", _comparison),
    Page("inside", "Inside the model", "account_tree", _inside, has_scores=False),
    Page("sent", "What left each hospital", "outbox", _sent, has_scores=False),
    Page("try", "Try an image", "add_photo_alternate", try_an_image, has_scores=False),
)
