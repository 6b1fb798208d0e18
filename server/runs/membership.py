"""Let a site join a finished run, or withdraw from it. Either makes a new run.

The new run begins with copies of the stages that it keeps, and is then resumed like any other. So
it calibrates and evaluates every stage anew, and does not need its parent again.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedsim.admission import check_federation, undeclared, undeclared_advice
from fedsim.errors import InputError, first_few, suggest
from fedsim.methods.registry import running_type
from fedsim.methods.resolving import changed, read_settings
from fedsim.protocol import Description
from fedsim.settings.sections import PERIOD, Settings
from server.coordination.contributions import artefacts_of, stage_artefact, stages_among
from server.embedded import Embedded, find_journal, training_again, vault
from server.planning.change import Change, Traces, before, heirs_of, joining, renewing, withdrawing
from server.planning.options import Options
from server.planning.plan import Plan, rows_of
from server.runs.launch import Launcher, chosen_runtime, discard_untrained
from server.store import Journal, Workspace, new_run, new_run_id, tables

_CHANGEABLE = ("positive", "negative", "skip_bad_files", "image.modality", "privacy.classes")


def join(run_id: str | None, newcomer: str, places: Options, launcher: Launcher) -> str:
    """`newcomer` is a site's name or its folder. `places` may say where folders have moved, and
    give the settings that a newcomer can make necessary.
    """
    parent, plan, options = _parent(launcher.workspace, run_id, places)
    order, site = list(plan.sites), newcomer
    if site not in (known := chosen_runtime(options).roster.sites):
        folder = Path(newcomer).expanduser().resolve()
        if options.deployment or not folder.is_dir():
            advice = "Give the path of its folder."
            if waiting := [name for name in known if name not in order]:
                advice = suggest(newcomer, waiting)
            elif options.deployment:
                advice = "Let it in with 'fedsim deploy add' first."
            raise InputError(f"The federation has no site '{newcomer}'. {advice}")
        site = folder.name
        options = options.model_copy(update={"guests": options.guests | {site: folder}})
    if site in order:
        raise InputError(f"Run {parent.id} has a site called '{site}' already. Name another.")
    child = child_of(parent, options, [*order, site], joining(site, _traces(parent)))
    values = newcomers_classes(parent, options, [site]) | places.values
    child.settings = with_changes(parent, values, "A newcomer") | {"rotation": 0}
    if not child.settings.get(PERIOD):
        child.settings["schedule"] = "listed"
    return _carry_out(launcher, parent, child, plan.stages)


def withdraw(
    run_id: str | None, site: str, places: Options, launcher: Launcher, *, retrain: bool
) -> str:
    """Without `retrain`, later sites keep what they inherited from it. With it, `site` may also
    be one that has withdrawn in that way before.
    """
    parent, plan, options = _parent(launcher.workspace, run_id, places)
    sites, traces, settings = plan.sites, _traces(parent), read_settings(parent.settings)
    if site not in sites and not (retrain and site in traces):
        again = "It has withdrawn already. Leave --no-retrain out to remove what others inherited."
        advice = again if site in traces else suggest(site, sites)
        raise InputError(f"Run {parent.id} has no site '{site}'. {advice}")
    if not (rest := {name: each for name, each in sites.items() if name != site}):
        raise InputError(
            f"'{site}' is the only site of run {parent.id}, so no model would be left. "
            "Remove the run with 'fedsim runs delete'."
        )
    scoring = _scoring_left(settings, rest.values())
    check_federation(rest, changed(settings, scoring), members=rest)
    inherits = running_type(settings).inherits
    heirs = [] if inherits == "nothing" else heirs_of(site, plan.sequence, traces)
    if heirs and settings.privacy.epsilon is not None:
        raise InputError(
            f"In the method '{settings.method}' {first_few(heirs)} went on training the model "
            f"that '{site}' left, and have spent their epsilon on that. Withdraw those first, from "
            "the last one back, or delete the run."
        )
    if heirs and inherits == "model" and not retrain:
        raise InputError(
            f"In the method '{settings.method}' {first_few(heirs)} went on training the model "
            f"that '{site}' left, so its part cannot be taken out. Leave --no-retrain out."
        )
    guests = {name: folder for name, folder in options.guests.items() if name != site}
    options = options.model_copy(update={"guests": guests})
    untouched = before(site, plan.sequence, traces)
    kept = plan.stages[: len(untouched)] if heirs and retrain else plan.stages
    change = withdrawing(site, heirs, traces, retrain=retrain, kept=untouched)
    child = child_of(parent, options, list(rest), change)
    child.settings = parent.settings | scoring
    for name, left in scoring.items():
        if lost := [each for each in getattr(settings, name) if each not in left]:
            launcher.listener.note(f"Without {site}, the setting {name} loses {first_few(lost)}.")
    try:
        return _carry_out(launcher, parent, child, kept)
    except InputError as error:
        if heirs and retrain:
            error.add_note(
                f"{first_few(heirs)} inherited from {site}, and need their training images to "
                "learn again without it. If those are gone, withdraw these sites first, from the "
                f"last one back; or give --no-retrain, and part of what {site} taught remains."
            )
        raise


def runs_holding(workspace: Workspace, site: str, *, besides: str) -> list[str]:
    """The runs of the workspace that have a site of this name, or traces of one."""
    runs = (workspace.load(run_id) for run_id in workspace.run_ids() if run_id != besides)
    return [run.id for run in runs if site in {*_traces(run), *(row.name for row in run.sites)}]


def _parent(
    workspace: Workspace, run_id: str | None, places: Options
) -> tuple[tables.Run, Plan, Options]:
    run = workspace.load_finished(run_id)
    if (plan := Plan.of(run)).joint:
        raise InputError(
            f"In run {run.id} all sites trained one model together (schedule joint), so none can "
            "be added or taken out. Start a new run with the sites that you want."
        )
    return run, plan, Options.model_validate(run.options).moved(places)


def newcomers_classes(parent: tables.Run, options: Options, sites: list[str]) -> dict[str, Any]:
    """A simulation's public list comes from the data, and so grows with it."""
    settings = read_settings(parent.settings)
    if options.deployment or not settings.privacy.guarded:
        return {}
    unlisted = changed(settings, {"privacy.classes": []})
    own = Embedded.open(options).only(sites).public_lists(unlisted)["privacy.classes"]
    known = {name.casefold() for name in settings.privacy.classes}
    new = [name for name in own if name.casefold() not in known]
    return {"privacy.classes": [*settings.privacy.classes, *new]} if new else {}


def with_changes(parent: tables.Run, values: Mapping[str, Any], who: str) -> dict[str, Any]:
    """The parent's settings, with those that leave all that its sites learnt as it is."""
    if not values:
        return parent.settings
    for key in sorted(values.keys() - _CHANGEABLE):
        raise InputError(
            f"{who} takes the settings of run {parent.id}, so leave out '{key}'. "
            f"Only these may be given: {', '.join(_CHANGEABLE)}."
        )
    old = read_settings(parent.settings)
    after = changed(old, values)
    if after.privacy != old.privacy and not (
        old.privacy.guarded and {*old.privacy.classes} <= {*after.privacy.classes}
    ):
        raise InputError(
            f"privacy.classes can only add to the list of run {parent.id}, which is "
            f"{first_few(old.privacy.classes, 30) or 'not in use'}."
        )
    if added := undeclared(after.privacy.classes, old.privacy.classes, after):
        raise InputError(undeclared_advice("the new data", added, after))
    if after.negative and not after.positive:
        raise InputError("negative would do nothing without positive. Give both, or neither.")
    if (modality := after.image.modality) != old.image.modality:
        other = "unscaled" if (modality or "").upper() == "CT" else "windowed"
        alters = any(getattr(site, other) for site in Plan.of(parent).sites.values())
        if alters or old.image.modality or old.image.version == 1:
            raise InputError(
                f"image.modality = {modality!r} could change how the images look that run "
                f"{parent.id} learnt from. Leave it out, or start a new run."
            )
    return after.model_dump(mode="json")


def _scoring_left(settings: Settings, sites: Collection[Description]) -> dict[str, list[str]]:
    """The settings that name classes and columns, as far as these sites can still be scored."""
    labels = {label for site in sites for label in site.classes}
    columns = {name for site in sites for name in site.subgroups}
    positive = [name for name in settings.positive if name in labels]
    positive = positive if labels - {*positive} else []
    return {
        "positive": positive,
        "negative": [name for name in settings.negative if positive and name in labels],
        "subgroups": [name for name in settings.subgroups if name in columns],
    }


def _traces(run: tables.Run) -> Traces:
    return Change.model_validate(run.change).traces if run.change else {}


def child_of(parent: tables.Run, options: Options, order: list[str], change: Change) -> tables.Run:
    child = new_run(new_run_id(), options.record())
    child.parent, child.change = parent.id, change.model_dump()
    child.federation = parent.federation | {
        "sites": order,
        "ordered": True,
        "origin": parent.origin,
    }
    return child


def _carry_out(launcher: Launcher, parent: tables.Run, child: tables.Run, kept: range) -> str:
    """The child has the parent's turns of the sites that stay, and their stages among `kept`."""
    workspace, plan, run_id = launcher.workspace, Plan.of(parent), child.id
    begun, options = (Options.model_validate(run.options) for run in (parent, child))
    own = None if options.superlink else vault(run_id, read_settings(child.settings), options.cache)
    journal = find_journal(workspace, parent.id, options.cache)
    may_be_erased = own or (options.superlink and not begun.superlink)
    lost = stages_among(journal.missing(), plan) if may_be_erased else []
    staying = [old for old, (name,) in plan.turns.items() if name in child.federation["sites"]]
    again = [plan.turns[old][0] for old in staying if old in kept and old in lost]
    copied = [old for old in staying if old in kept and old not in lost]
    if again:
        keeping = {plan.turns[old][0] for old in copied}
        child.change = renewing(Change.model_validate(child.change), again, keeping).model_dump()
    rounds, artefacts = [], {}
    for new, old in enumerate(staying, start=1):
        if old in copied:
            rounds += [
                replace(r, run_id=run_id, stage=new) for r in parent.rounds if r.stage == old
            ]
            own_name, *alignments = artefacts_of(plan, old)
            artefacts[stage_artefact(new)] = journal.read(own_name)
            if plan.sites[plan.turns[old][0]].software.clip:
                artefacts |= {name: journal.read(name) for name in alignments}
    with workspace.claim(run_id):
        rows = [*rows_of(plan.copied(run_id, staying), plan.sites), *rounds]
        Journal(workspace, run_id, own).commit([child, *rows], artefacts)
    try:
        with training_again(parent.id, again, launcher.listener):
            return launcher.resume(run_id, Options())
    except InputError as error:
        if discard_untrained(workspace, run_id, inherited=len(rounds)):
            error.add_note(f"No run was made, and run {parent.id} is as it was.")
        raise
