"""The command that lets each hospital of a run train alone, on the same cases."""

import json

from dashboard.blocks import Blocks, Command, Heading, Note
from dashboard.reading import ALONE, is_alone, is_joint
from dashboard.runs import OF_THE_INPUT, Runs, settings_of
from fedsim.methods.resolving import acting
from fedsim.settings.files import flatten
from fedsim.settings.sections import Settings
from server.planning.options import Options
from server.reporting.reports import Report
from server.reporting.wording import command_line


def how_to_compare(runs: Runs, report: Report) -> Blocks:
    several = len(report["order"]) > 1
    if report["status"] != "finished" or is_alone(report) or not several or runs.gain(report):
        return
    yield Heading("What would each hospital achieve alone?")
    if change := report["change"]:
        yield Note(
            f"This run was made from run {report['parent']} by 'fedsim {change['action']}'. To see "
            f"it, do the same to a run with the method {ALONE} on that run's data."
        )
        return
    yield Note("Run this in a terminal. 'My hospital' then shows what each gained by joining.")
    yield Command(
        command_line(runs.workspace, "run", *_arguments(runs.options(report["run"]), report))
    )


def _arguments(options: Options, report: Report) -> list[str]:
    """What the run was asked for, less what training alone has no use for."""
    stored, defaults = settings_of(report), flatten(Settings().model_dump())
    # Spelt out even if they were not asked for: the defaults of its day may have been others.
    shaping = (key for key in defaults if key.startswith((*OF_THE_INPUT, "split.", "seed")))
    asked = [
        *options.values,
        *(key for key in shaping if _text(stored[key]) != _text(defaults[key])),
    ]
    values = {key: stored[key] for key in asked if stored.get(key) is not None}
    if is_joint(report):
        values["schedule"] = defaults["schedule"]
    usable = acting(values | {"method": ALONE, "task": report["task"]}, options.preset or "default")
    flags = {
        "--data": options.data,
        "--demo": None if options.data else options.demo,
        "--superlink": options.superlink,
        "--cache": options.cache,
        "--preset": options.preset,
        "--method": ALONE,
    }
    pairs = [(flag, str(value)) for flag, value in flags.items() if value]
    pairs += [
        ("--set", f"{key}={_text(value)}")
        for key, value in values.items()
        if key in usable - {"method"}
    ]
    return [word for pair in pairs for word in pair]


def _text(value: object) -> str:
    """As --set reads it."""
    return json.dumps(value, ensure_ascii=False)
