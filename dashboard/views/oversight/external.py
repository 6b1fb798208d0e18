"""What the other hospitals' model does at one that it has never met, as `fedsim validate` found."""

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
from dashboard.charts.oversight import side_by_side
from dashboard.reading import change_cell, is_alone, is_joint
from dashboard.runs import Runs
from dashboard.wording import BY_IMAGE, SCREENING, TITLES, TOO_SMALL, counted
from fedsim.privacy.guarantee import in_short
from server.planning.options import Options
from server.reporting.reports import Report
from server.reporting.wording import command_line, is_estimated

TITLE = "At a new hospital"

_MEAN = "Mean over hospitals"
_MODELS = {"external": "The others' model", "alone": "Its own model", "joined": "After joining"}
_CHANGES = {
    "against_alone": "The others' against its own",
    "on_joining": "Joined against the others'",
}
_LEAD = (
    "External validation tests a model at a hospital that never taught it. Each hospital is left "
    "out in turn, and tests the model of all the others."
)


def how_to_validate(runs: Runs, report: Report) -> Blocks:
    yield Lead(_LEAD)
    yield Notice("info", "No external validation of this method and data set is on record.")
    options = Options.model_validate(runs.entries[report["run"]].options)
    if is_alone(report) or is_joint(report) or not report["order"][1:]:
        yield Note("It takes two hospitals or more, which teach one model in turn.")
    elif options.superlink:
        yield Note("'fedsim validate' needs all hospitals' data on one computer.")
    else:
        flags = {"--data": options.data, "--demo": None if options.data else options.demo}
        flags |= {"--cache": options.cache, "--method": report["method"]}
        words = (word for flag, value in flags.items() if value for word in (flag, str(value)))
        yield Note("Run this in a terminal, with any settings of your own:")
        yield Command(command_line(runs.workspace, "validate", *words))


def validated(validation: Report) -> Blocks:
    key, places = validation["score"], [*validation["sites"].items(), (_MEAN, validation["mean"])]
    runs = [run for each in validation["repeats"] for run in (*each["left_out"], each["alone"])]
    yield Lead(
        f"{_LEAD} These figures come from {counted(len(runs), 'run')}, as of "
        f"{validation['created'][:10]}. Those that teach one model together use this run's "
        "method. Their settings and data can differ from this run's."
    )
    yield Sentences(validation["summary"])
    split = BY_IMAGE if validation["split_by_image"] else "split by patient"
    privacy = in_short(validation["privacy"]) + ", estimated scores" * is_estimated(validation)
    about = {"Run": " ".join(runs), "Split": split, "Privacy": privacy}
    title = TITLES[key] + f", {BY_IMAGE}" * validation["split_by_image"]
    yield Heading(title)
    scores = {name: {t: _score(own[m], key) for m, t in _MODELS.items()} for name, own in places}
    if any(found.interval for own in scores.values() for found in own.values()):
        yield Chart(f"{title} of three models at each hospital", side_by_side(scores, TITLES[key]))
    rows: list[list[Cell]] = [
        [name, *scores[name].values(), *(change_cell(own[change]) for change in _CHANGES)]
        for name, own in places
    ]
    yield Table("external", ["Hospital", *_MODELS.values(), *_CHANGES.values()], rows, about=about)
    for score, heading in SCREENING.items():
        if any(validation["mean"][model].get(score) is not None for model in _MODELS):
            rows = [[name, *(_score(own[m], score) for m in _MODELS)] for name, own in places]
            yield Heading(heading)
            yield Table(score, ["Hospital", *_MODELS.values()], rows, about=about)
    yield Heading("Hospital by hospital")
    yield Sentences([" ".join(site["sentences"]) for site in validation["sites"].values()])
    yield Note(" ".join(validation["notes"]))


def _score(scores: Report, key: str) -> Score:
    if (value := scores.get(key)) is None:
        return Score(None, note="" if key in SCREENING else TOO_SMALL)
    return Score(value, scores["intervals"][key], unsure=not scores["intervals"][key])
