"""What each hospital gained by joining, or the command that finds out."""

import json
from collections.abc import Iterator

from dashboard.blocks import Blocks, Cell, Command, Heading, Note, Score, Sentences, Table
from dashboard.reading import change_cell, hospitals, is_alone, is_joint, task_of
from dashboard.runs import OF_THE_INPUT, OF_TRAINING, Gain, Runs, settings_of
from dashboard.wording import CHANCE, TITLES, TOO_SMALL, amount, in_sentence, listed, spoken
from fedsim.methods.resolving import acting, resolve_settings
from fedsim.settings.files import flatten
from server.planning.options import Options
from server.reporting.hospitals import ALONE
from server.reporting.reports import Report
from server.reporting.wording import command_line, has_fingerprints, has_noise

_MEAN = "Mean over hospitals"
_VERDICTS = {
    "better": "That is a gain, by more than chance.",
    "worse": "That is a loss, by more than chance.",
    "noise": "That could be chance.",
    None: "Whether that is chance cannot be told.",
}

_WITH_ITS_RECIPE = "routed"
"""The method that training alone is otherwise the same as."""


def sentence(report: Report, name: str | None, gain: Gain) -> Iterator[str]:
    """Of one hospital, or of their mean."""
    found = gain.within["mean"] if name is None else gain.within["sites"].get(name)
    if not (change := change_cell(found)):
        return
    whose = "a hospital's" if name is None else "this hospital's"
    alone, joined = (amount(Score(found[end])) for end in ("before", "after"))
    start = f"Over {gain.folds} folds, joining" if gain.folds > 1 else "Joining"
    yield (
        f"{start} changes {whose} {in_sentence(task_of(report).headline)} by {spoken(change)}"
        f"{' on average' * (name is None)}: {alone} alone, {joined} joined. "
        f"{_VERDICTS[found['verdict']]}"
    )


def each_hospital(report: Report, gain: Gain | None) -> Blocks:
    if not gain:
        return

    def cells(found: Report | None) -> list[Cell]:
        if not (found and (change := change_cell(found))):
            return [None, None, Score(None, note=TOO_SMALL if found else "not tested")]
        return [Score(found["before"]), Score(found["after"]), change]

    title, sites = TITLES[task_of(report).headline], gain.within["sites"]
    yield Heading("What did each hospital gain by joining?")
    if told := list(sentence(report, None, gain)):
        yield Sentences(told)
    rows = [[hospital, *cells(sites.get(name))] for name, hospital in hospitals(report).items()]
    rows.append([_MEAN, *cells(gain.within["mean"])])
    yield Table("gains", ["Hospital", f"{title} alone", f"{title} joined", "Gain"], rows)
    folds = f" The test cases of {gain.folds} folds' runs are taken together." * (gain.folds > 1)
    yield Note(f"{source(gain)}{folds} {CHANCE}")


def source(gain: Gain) -> str:
    unlike = f" The two also differ in {listed(gain.unlike)}." if gain.unlike else ""
    return (
        f"The change is from run {gain.alone}, in which each hospital's model learnt from its own "
        f"cases only, to run {gain.together}.{unlike}"
    )


def how_to_compare(runs: Runs, report: Report) -> Blocks:
    """The command that lets each hospital of a run train alone, on the same cases."""
    several = len(report["order"]) > 1
    if report["status"] != "finished" or is_alone(report) or not several or runs.gain(report):
        return
    yield Heading("What would each hospital achieve alone?")
    options = Options.model_validate(runs.entries[report["run"]].options)
    if not has_fingerprints(report):
        yield Note(
            "This run's hospitals sent no fingerprint of their cases, so no other run can be held "
            "against it. Whoever holds the data can find out with 'fedsim compare --methods "
            f"{report['method']},{ALONE} --set privacy.epsilon={report['privacy']['epsilon']:g}'."
        )
        return
    if change := report["change"]:
        yield Note(
            f"This run was made from run {report['parent']} by 'fedsim {change['action']}'. To see "
            f"it, do the same to a run with the method {ALONE} on that run's data."
        )
        return
    yield Note("Run this in a terminal. The dashboard then shows what each gained by joining.")
    yield Command(command_line(runs.workspace, "run", *_arguments(options, report)))


def _arguments(options: Options, report: Report) -> list[str]:
    """What the run was asked for, less what training alone has no use for."""
    preset, alone = options.preset or "default", {"method": ALONE, "task": report["task"]}
    stored, defaults = settings_of(report), flatten(resolve_settings(alone, preset).model_dump())
    # Spelt out even if they were not asked for: the defaults of its day may have been others.
    recipe = OF_TRAINING if report["method"] == _WITH_ITS_RECIPE else ()
    kept = (*OF_THE_INPUT, *recipe, "split.", "seed")
    shaping = (key for key in defaults if key.startswith(kept))
    unusual = [key for key in shaping if _text(stored[key]) != _text(defaults[key])]
    asked = [*options.values, *unusual]
    values = {key: stored[key] for key in asked if stored.get(key) is not None}
    if has_noise(report):  # A model that stays at home needs none.
        values = {key: value for key, value in values.items() if not key.startswith("privacy.")}
    if is_joint(report):
        values["schedule"] = defaults["schedule"]
    usable = acting(values | alone, preset)
    usable.discard("method")
    flags = {
        "--data": options.data,
        "--demo": None if options.data else options.demo,
        "--superlink": options.superlink,
        "--cache": options.cache,
        "--preset": options.preset,
        "--method": ALONE,
    }
    pairs = [(flag, str(value)) for flag, value in flags.items() if value]
    pairs += [("--set", f"{key}={_text(values[key])}") for key in values if key in usable]
    return [word for pair in pairs for word in pair]


def _text(value: object) -> str:
    """As --set reads it."""
    return json.dumps(value, ensure_ascii=False)
