"""Whether a hospital's new images still suit the model, as `fedsim monitor` found."""

from collections.abc import Iterator, Sequence

from dashboard.blocks import (
    Blocks,
    Cell,
    Chart,
    Command,
    Heading,
    Lead,
    Note,
    Notice,
    Score,
    Sentences,
    Table,
)
from dashboard.charts.oversight import against_a_line
from dashboard.reading import change_cell
from dashboard.wording import TITLES, in_sentence, listed
from fedsim.methods.registry import KEEPING
from server.reporting.reports import Report
from server.reporting.wording import command_line, is_guarded
from server.store import Workspace

TITLE = "Does it still fit?"

_LOOKS = {
    "familiar": "familiar",
    "unclear": "may have changed",
    "changed": "changed",
    "unknown": "cannot tell",
}
_LEAD = (
    "A new scanner, protocol or kind of patient can make a model worse without anyone noticing. "
    "This is called drift."
)


def how_to_watch(workspace: Workspace, report: Report) -> Blocks:
    yield Lead(_LEAD)
    yield Notice("info", "No check of new images is on record for this run's model.")
    if report["status"] == "finished" and report["method"] not in KEEPING:  # Those have no export.
        yield Note("To check a hospital's new images, with or without labels, run in a terminal:")
        yield Command(command_line(workspace, "export", report["run"], "--to", "MODEL"))
        named = ["--workspace", str(workspace.folder)]
        yield Command(command_line(Workspace(), "monitor", "MODEL", "FOLDER", *named))


def watched(report: Report, watches: Sequence[Report]) -> Blocks:
    yield Lead(f"{_LEAD} Each period's new images were held against this run's model.")
    if is_guarded(report):
        yield Notice("info", "The figures on this page are exact. Nothing protects them.")
    for number, watch in enumerate(watches, start=1):
        own = f", with the model as finished at {watch['finished_at']}" * bool(watch["finished_at"])
        yield Heading(f"{watch['name']}{own}")
        yield from _in_words(watch["periods"])
        yield from _charts(watch)
        yield _table(watch, f"drift-{number}")
        yield Note(
            "Where nothing has changed, each check is made to raise a false alarm in at most "
            f"{watch['false_alarm_rate']:.0%} of periods. Periods of under "
            f"{watch['fewest_patients']} patients are not kept. {' '.join(watch['cautions'])}"
        )


def _alarms(period: Report) -> Iterator[str]:
    if period["looks"]["verdict"] == "changed":
        yield "the images looked different"
    if period["performance"] and period["performance"]["verdict"] == "worse":
        yield "the model did worse than in its tests"


def _in_words(periods: Sequence[Report]) -> Blocks:
    """The latest period and the undated images in full. Of the others, only the alarms."""
    dated = [each for each in periods if each["first"]]
    for each in (*dated[-1:], *(each for each in periods if not each["first"])):
        text = " ".join([f"{each['title']}:", *filter(None, each["sentences"].values())])
        yield Notice("warning", text) if any(_alarms(each)) else Sentences([text])
    kinds = dict.fromkeys(alarm for each in dated[:-1] for alarm in _alarms(each))
    for kind in kinds:
        titles = (each["title"] for each in dated[:-1] if kind in _alarms(each))
        yield Sentences([f"Earlier, {kind} in {listed(titles, most=12)}."])


def _charts(watch: Report) -> Blocks:
    periods, rows = watch["periods"], []
    titles = [each["title"] for each in periods]
    for title, looks in ((each["title"], each["looks"]) for each in periods):
        if looks["shift"] is not None:
            shift = Score(looks["shift"], looks["interval"])
            rows.append((title, shift, looks["limit"], looks["verdict"] == "changed"))
    if rows and periods[1:]:
        chart = against_a_line(titles, rows, "How far the images have moved", ".2f")
        yield Chart("How far each period's images have moved", chart)
        yield Note(
            "At 0 the images are like those that the model learnt from. The grey line is what "
            "other patients alone may bring. A vertical line wholly above it raises an alarm, and "
            "so do many images that are unfamiliar one by one. A red triangle marks an alarm."
        )
    changes = ((each["title"], each["performance"]) for each in periods)
    rows = [
        (title, _in_points(found), 0, found["verdict"] == "worse")
        for title, found in changes
        if found and found["interval"]
    ]
    if rows and periods[1:]:
        title = f"Change in {in_sentence(watch['metric'])}"
        yield Chart(
            f"{title} in each period", against_a_line(titles, rows, f"{title}, in points", ".0f")
        )
        yield Note(
            "The grey line is the model's result in its own tests. Vertical lines are 95% "
            "confidence intervals, and a red triangle marks one that lies wholly below."
        )


def _in_points(change: Report) -> Score:
    return Score(100 * change["difference"], [100 * end for end in change["interval"]])


def _table(watch: Report, name: str) -> Table:
    labelled = any(each["performance"] for each in watch["periods"])

    def performance(found: Report | None) -> list[Cell]:
        if not (found and found["classes"]):
            return [Score(None, note="too few labels" if found else "no labels"), None, None]
        mean = "mean " * (len(found["classes"]) > 1)
        now = Score(found["after"], note=f"{mean}for {listed(found['classes'])}")
        then = Score(found["before"], note=f"at {found['against'] or 'all its hospitals'}")
        return [now, then, change_cell(found)]

    rows = [
        [
            *(each["title"], each["images"], each["patients"], _LOOKS[each["looks"]["verdict"]]),
            Score(each["looks"]["unfamiliar"]),
            *(performance(each["performance"]) if labelled else ()),
        ]
        for each in watch["periods"]
    ]
    score = TITLES[watch["metric"]]
    header = ["Period", "Images", "Patients", "How they look", "Unfamiliar images"]
    header += [f"{score} in the period", f"{score} in its tests", "Change"] * labelled
    return Table(name, header, rows, about={"Hospital": watch["name"]})
