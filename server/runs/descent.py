"""Update a finished run, carry out an erasure, or score it again. Each makes a new run.

The new run begins as a copy of its parent, and is resumed. The sites then describe themselves anew,
and the coordinator forgets and adds what that calls for.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fedsim.errors import InputError, first_few, suggest
from fedsim.methods.resolving import changed, read_settings
from fedsim.settings.sections import Settings
from server.coordination.contributions import artefacts_of, stages_among
from server.coordination.revising import differs, first_outdated
from server.embedded import Embedded, find_journal, forget_run, training_again, vault
from server.planning.change import Change, change_of
from server.planning.deployable import check_public_lists
from server.planning.options import Options
from server.planning.plan import Plan, rows_of
from server.runs.launch import Launcher, chosen_runtime
from server.runs.membership import child_of, newcomers_classes, with_changes
from server.store import MODEL, Journal, tables

SCORING = (
    *("positive", "negative", "target_sensitivity", "subgroups"),
    *("privacy.subgroup_values", "save_case_scores"),
)
"""The settings that bear on no training."""


def update(
    run_id: str | None, site: str | None, margin: float, places: Options, launcher: Launcher
) -> str:
    """`site` alone looks for what is new, or else all do. If none finds any, returns the parent."""
    if math.isnan(margin):
        raise InputError("Give --margin a number of points, from 0 to 100.")
    parent, plan, options = _parent(run_id, places, launcher)
    if plan.joint:
        raise InputError(
            f"In run {parent.id} all sites trained one model together (schedule joint), so none "
            "can take another turn. Start a new run."
        )
    if site is not None and site not in plan.sites:
        advice = f"{suggest(site, plan.sites)} A new one is added with 'fedsim join'."
        raise InputError(f"Run {parent.id} has no site '{site}'. {advice}")
    if strangers := [
        name for name in chosen_runtime(options).roster.sites if name not in plan.sites
    ]:
        launcher.listener.note(
            f"Not in this run: {first_few(strangers)}. 'fedsim join' adds a site."
        )
    values = newcomers_classes(parent, options, [site] if site else [*plan.sites]) | places.values
    settings = with_changes(parent, values, "An update")
    change = Change(action="update", site=site or "", margin=margin)
    child = _copy(launcher, parent, options, change, settings)
    made = change_of(child)
    if (
        made.trained
        or made.erased
        or any(map(differs, plan.sites.values(), Plan.of(child).sites.values()))
    ):
        return child.id
    _discard(launcher, child)
    noisy = read_settings(settings).privacy.epsilon is not None
    found = "Too few new patients for a turn under noise" if noisy else "Nothing has changed"
    launcher.listener.note(f"{found}, so no run was made. Run {parent.id} stands.")
    if {"positive", "negative"} & places.values.keys():
        launcher.listener.note("So --set did nothing. 'fedsim score' takes positive and negative.")
    return parent.id


def erase(run_id: str | None, site: str | None, places: Options, launcher: Launcher) -> str:
    """Redo all that erased patients bore on. Returns the parent if no site has erased any."""
    parent, _, options = _parent(run_id, places, launcher)
    try:
        child = _copy(launcher, parent, options, Change(action="erase", site=site or ""))
    except InputError as error:
        error.add_note(
            "The model still holds the patient. Turns that are done again need their images, or "
            "their cached features. If both are gone, withdraw the site or start a new run."
        )
        raise
    if change_of(child).erased:
        return child.id
    _discard(launcher, child)
    return parent.id


def score(run_id: str | None, places: Options, launcher: Launcher) -> str:
    """With the settings of `places`, which may only be those of `SCORING`."""
    parent, plan, options = _parent(run_id, places, launcher)
    old = read_settings(parent.settings)
    for key in sorted(places.values.keys() - SCORING):
        raise InputError(
            f"Scoring again trains nothing, so leave out '{key}'. Only these may be given: "
            f"{', '.join(SCORING)}."
        )
    settings = changed(old, places.values)
    # The tables may have other values by now. With noise, asking twice gives the same answer.
    rereads = places.values.get("subgroups") and old.privacy.epsilon is None
    if settings == old and not rereads:
        raise InputError(
            f"Run {parent.id} was scored with these settings already. Give --set a new value of "
            f"{first_few(SCORING, 10)}."
        )
    for key in places.values.keys() & (idle := settings.idle_keys()):
        raise InputError(f"The setting {key} would do nothing: {idle[key]}. Leave it out.")
    if settings.privacy.guarded and not options.deployment:
        if "subgroups" in places.values and "privacy.subgroup_values" not in places.values:
            settings = changed(settings, {"privacy.subgroup_values": []})
        settings = changed(
            settings, Embedded.open(options).only([*plan.sites]).public_lists(settings)
        )
    check_public_lists(settings)
    listed = settings.privacy.classes
    for name in sorted({*settings.positive, *settings.negative} - {*listed}) if listed else ():
        raise InputError(f"Run {parent.id} has no class '{name}'. {suggest(name, listed)}")
    record = settings.model_dump(mode="json")
    return _copy(launcher, parent, options, Change(action="score"), record, _unscored(settings)).id


def _parent(
    run_id: str | None, places: Options, launcher: Launcher
) -> tuple[tables.Run, Plan, Options]:
    run = launcher.workspace.load_finished(run_id)
    return run, Plan.of(run), Options.model_validate(run.options).moved(places)


def _discard(launcher: Launcher, run: tables.Run) -> None:
    launcher.workspace.delete(run.id)
    forget_run(run.id, Options.model_validate(run.options).cache)


Scored = Callable[[tables.Run], list[tables.Stage | tables.Metric]]
"""From a parent to those of its calibrations and tests that still hold."""


def _all_scores(parent: tables.Run) -> list[tables.Stage | tables.Metric]:
    return [*parent.stages, *parent.metrics]


def _unscored(settings: Settings) -> Scored:
    """The choices stay, and the screening threshold goes. Guarded sites give both at once."""

    def without_threshold(calibration: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in calibration.items() if key != "positives"}

    return lambda parent: [
        replace(row, calibration=without_threshold(row.calibration))
        for row in parent.stages
        if not settings.privacy.guarded
    ]


def _copy(
    launcher: Launcher,
    parent: tables.Run,
    options: Options,
    change: Change,
    settings: dict[str, Any] | None = None,
    scored: Scored = _all_scores,
) -> tables.Run:
    """Make the child, and take it to its end. One that is refused before it trains is removed."""
    workspace, plan = launcher.workspace, Plan.of(parent)
    if parent.change:
        before = change_of(parent)
        review = None if change.action == "update" else before.review
        change = change.model_copy(update={"traces": before.traces, "review": review})
    child = child_of(parent, options, list(plan.sites), change)
    run_id, child.settings = child.id, settings or parent.settings
    journal = find_journal(workspace, parent.id, options.cache)
    own = None if options.superlink else vault(run_id, read_settings(child.settings), options.cache)
    lost, held = stages_among(journal.missing(), plan), {MODEL, *journal.statistics()}
    kept = [stage for stage in plan.stages if stage not in lost]
    names = {MODEL, *(name for stage in kept for name in artefacts_of(plan, stage))} & held
    rounds = [row for row in parent.rounds if row.stage in kept]
    first_anew = min([*lost, first_outdated(parent)])
    scores = [
        row
        for row in scored(parent)
        if (row.number if isinstance(row, tables.Stage) else row.stage) < first_anew
    ]
    rows = rows_of(plan.copied(run_id, plan.stages), plan.sites)
    rows += [replace(row, run_id=run_id) for row in (*rounds, *scores)]
    with workspace.claim(run_id):
        artefacts = {
            name: journal.read(name)
            for name in names - ({MODEL} if first_anew in plan.stages else set())
        }
        Journal(workspace, run_id, own).commit([child, *rows], artefacts)
    again = [site for stage in lost for site in plan.turns[stage]]
    try:
        with training_again(parent.id, again, launcher.listener):
            return workspace.load(launcher.resume(run_id, Options()))
    except InputError as error:
        theirs = {(row.stage, row.number, row.seconds) for row in rounds}
        now = workspace.load(run_id)
        if all((row.stage, row.number, row.seconds) in theirs for row in now.rounds):
            _discard(launcher, now)
            error.add_note(f"No run was made, and run {parent.id} is as it was.")
        raise
