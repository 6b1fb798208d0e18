"""The pages: which blocks each shows, and the choices between them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import streamlit as st

from dashboard.blocks import Block
from dashboard.reading import is_alone, metrics_of
from dashboard.runs import Runs
from dashboard.screen.elements import choose, draw
from dashboard.screen.trial import try_an_image
from dashboard.views import forgetting, hospital, inside, overview, sent, state
from dashboard.views.oversight import descent, drift, external
from dashboard.views.several import comparison, gains
from dashboard.views.study import paper
from dashboard.wording import TITLES, method_title
from server.reporting.hospitals import ALONE
from server.reporting.reports import Report


@dataclass(frozen=True)
class Page:
    path: str
    title: str
    icon: str
    show: Callable[[Runs, Report], None]
    has_scores: bool = True
    counts_rounds: bool = False
    """It has something new to show after each round, not only after each turn."""


def _draw(blocks: Iterable[Block], report: Report) -> None:
    draw(blocks, report["run"], state.provenance(report))


def _overview(runs: Runs, report: Report) -> None:
    _draw(overview.summary(report), report)
    if metric := _metric(report):
        _draw(overview.curves(report, metric), report)
    _draw(overview.by_hospital(report), report)
    _draw(gains.each_hospital(report, runs.gain(report)), report)
    draw(gains.how_to_compare(runs, report))


def _hospital(runs: Runs, report: Report) -> None:
    names, together = {name: name for name in report["order"]}, "*"
    while together in names:
        together += "*"
    titles = names | {together: hospital.TOGETHER}
    if chosen := choose("hospital", "Hospital", titles):
        name = names.get(chosen)
        about = {"Hospital": titles[chosen]} | state.provenance(report, name)
        blocks = hospital.results(report, name, runs.gain(report))
        draw(blocks, f"{report['run']}-{titles[chosen]}", about)
        draw(gains.how_to_compare(runs, report))


def _forgetting(_runs: Runs, report: Report) -> None:
    _draw(forgetting.summary(report), report)
    if metric := _metric(report):
        _draw(forgetting.turn_by_turn(report, metric), report)
    _draw(forgetting.since_joining(report), report)


def _comparison(runs: Runs, report: Report) -> None:
    others = [run for run in runs.finished() if run["task"] == report["task"]]
    if any(run["federation"] != report["federation"] for run in others):
        scopes = {"same": "Runs on this data set", "all": "All runs"}
        if _switch("scope", "Which runs", scopes) != "all":
            others = [run for run in others if run["federation"] == report["federation"]]
    draw(comparison.side_by_side(report, others), report["run"])
    peers = {
        run["run"]: run
        for run in reversed(others)
        if run["run"] != report["run"] and run["fingerprints"] == report["fingerprints"]
    }
    if peers and report["status"] == "finished":
        draw([comparison.PAIRED])
        titles = {
            k: f"{k}, {method_title(r['method'])}, seed {r['seed']}" for k, r in peers.items()
        }
        if chosen := choose("against", "The other run", titles):
            # Training alone is where a hospital starts from, whichever run is open.
            start = is_alone(report) and peers[chosen]["method"] != ALONE
            before, after = (report, peers[chosen]) if start else (peers[chosen], report)
            found = runs.against(after["run"], before["run"])
            _draw(comparison.paired(report, before, after, found), report)
    draw(gains.how_to_compare(runs, report))


def _drift(runs: Runs, report: Report) -> None:
    if watches := runs.watches(report["run"]):
        draw(drift.watched(report, watches), report["run"], {"Run": report["run"]})
    else:
        draw(drift.how_to_watch(runs.workspace, report))


def _external(runs: Runs, report: Report) -> None:
    found = runs.validation(report["run"])
    draw(
        external.validated(found) if found else external.how_to_validate(runs, report), "validation"
    )


def _descent(runs: Runs, report: Report) -> None:
    _draw(descent.history(report, runs.children(report["run"])), report)


def _study(_runs: Runs, report: Report) -> None:
    _draw(paper.study(report), report)


def _inside(_runs: Runs, report: Report) -> None:
    _draw(inside.workings(report), report)


def _sent(_runs: Runs, report: Report) -> None:
    draw(sent.account(report), report["run"], {"Run": report["run"]})


def _metric(report: Report) -> str | None:
    titles = {metric: TITLES[metric] for metric in metrics_of(report)}
    return _switch("metric", "Score", titles)


def _switch(name: str, label: str, titles: dict[str, str]) -> str | None:
    return choose(name, label, titles, st.radio, horizontal=True, label_visibility="collapsed")


PAGES = (
    Page("overview", "Overview", "monitoring", _overview),
    Page("hospital", "My hospital", "local_hospital", _hospital),
    Page("forgetting", "Did it get worse?", "history", _forgetting),
    Page("drift", drift.TITLE, "troubleshoot", _drift, has_scores=False),
    Page("external", external.TITLE, "travel_explore", _external, has_scores=False),
    Page("history", descent.TITLE, "timeline", _descent, has_scores=False),
    Page("compare", "Compare runs", "compare_arrows", _comparison),
    Page("study", paper.TITLE, "article", _study),
    Page("inside", "Inside the model", "account_tree", _inside, has_scores=False),
    Page("sent", "What left each hospital", "outbox", _sent, has_scores=False, counts_rounds=True),
    Page("try", "Try an image", "add_photo_alternate", try_an_image, has_scores=False),
)
