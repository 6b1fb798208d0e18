"""A dry run: test the connection, and show what would leave, without sending any of it."""

import json
import math
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rich.filesize import decimal

from fedsim import protocol
from fedsim.admission import refusals
from fedsim.backbone import find_checkpoint
from fedsim.errors import FedsimError, InputError
from fedsim.hosting.console import plain_console
from fedsim.methods.base import Method, Turn
from fedsim.methods.registry import build_method
from fedsim.methods.resolving import changed, resolve_settings
from fedsim.settings.sections import Settings
from fedsim.tasks import TASKS
from fedsim.tasks.tallies import Forms
from sites.cache.folder import cache_folder
from sites.cases.state import RunState
from sites.client import releases
from sites.client.guarded import GuardedSite
from sites.client.kit import FILE_NAME, Host, Kit
from sites.client.site import Site
from sites.gate import Kept, admit_site
from sites.node.connection import Connection
from sites.node.sent import shape_lines
from sites.privacy import outlook
from sites.privacy.account import Account, forecast
from sites.privacy.describing import unlisted


class _Understudy(Host):
    """The site with an account that is thrown away, as is all that it pays for."""

    scratch: Path

    def account(self) -> Account:
        return Account(self.scratch, self.privacy)


def rehearse(kit: Kit) -> None:
    """What would leave is shown even if the server cannot be joined. That error comes last."""
    console = plain_console()
    try:
        Connection(kit).test()
    except FedsimError:
        console.print(*_what_would_leave(kit), sep="\n")
        raise
    console.print(f"{kit.server} answers, shows the right certificate, and knows this site's key.")
    console.print("", *_what_would_leave(kit), sep="\n")


def _what_would_leave(kit: Kit) -> list[str]:
    values, cache = kit.plan(), cache_folder(kit.cache)
    try:
        find_checkpoint(values["backbone.name"])
    except InputError as error:
        error.add_note(f"At a site, name the folder under [models] in {kit.folder / FILE_NAME}.")
        raise
    settings = resolve_settings(values)
    privacy, spends = settings.privacy, forecast(kit.account(), settings.privacy)
    kept = admit_site(kit.site, settings, cache)
    exact, cautions = kept.manifest.holdings(kit.site, settings), []
    for refusal in refusals({exact.site: exact}, settings, complete=False):
        raise InputError(refusal.text)
    if privacy.guarded and not privacy.classes:
        cautions.append(f"{outlook.NO_CLASS_LIST} Above, this site's own classes stand in for it.")
        settings = changed(settings, {"privacy.classes": [*exact.classes]})
    elif privacy.guarded:
        cautions += filter(None, [unlisted(kept.manifest, privacy.classes)])
    if privacy.epsilon is not None:
        cautions += outlook.cautions({exact.site: kept.manifest})
    site, opening = _opening(kit, settings, kept)
    for refusal in refusals({site.site: site}, settings, complete=False):
        raise InputError(refusal.text)
    method = build_method(settings, site.software.shape)
    return [
        f"In a run of the method '{settings.method}', this would leave.",
        "",
        *opening,
        *_training(site, method),
        *_scoring(site, method),
        "",
        *(f"Warning: {text}" for text in cautions),
        spends,
        f"None of it has been sent, and nothing is spent. Features would be kept in {cache}.",
    ]


def _opening(kit: Kit, settings: Settings, kept: Kept) -> tuple[protocol.Description, list[str]]:
    """The site's description, and the lines on all that it says before training."""
    run, cache, privacy = (
        f"dry-run-{secrets.token_hex(4)}",
        cache_folder(kit.cache),
        settings.privacy,
    )
    request, lines = protocol.Describe(run=run, settings={}, data={}), []
    try:
        RunState(cache, run, kit.site.name).save_manifest(kept.manifest, kept.pictures)
        if privacy.guarded:
            offer = GuardedSite(kit, protocol.Consent(**dict(request)), settings).answer({}).header
            lines += _fields(
                "To agree to the run, with 1 for a listed class or a kind of file", offer
            )
        with TemporaryDirectory(dir=cache / "runs" / run) as scratch:
            host = _Understudy(
                **{k: getattr(kit, k) for k in Host.model_fields}, scratch=Path(scratch)
            )
            said = (GuardedSite if privacy.guarded else Site)(host, request, settings).answer({})
    finally:
        shutil.rmtree(cache / "runs" / run, ignore_errors=True)
    site = protocol.Description.model_validate(said.header)
    if not privacy.guarded:
        return site, _fields("At the start", site)
    when = "At the start, the same again with these counts"
    if privacy.epsilon is not None:
        when += " of patients. A run draws other noise for them, so keep these here"
    return site, lines + _fields(when, site, besides=dict(offer))


def _training(site: protocol.Description, method: Method[Any]) -> Iterator[str]:
    settings, counts = method.settings, [site.train[label] for label in site.taught]
    scope = protocol.Scope(sites=[site.site], groups=[site.site], classes=site.taught)
    turn = Turn(site.site, 1, 1, site.taught, counts, site.training_cases, scope)
    first, last = (
        releases.Training(method, replace(turn, round=n)).shapes for n in (1, method.rounds)
    )
    if clip := site.software.clip:
        yield from _tensors("For zero-shot use", releases.AlignmentSums(method.shape, clip).shapes)
    when = f"In each of {method.rounds} rounds" if method.rounds > 1 else "In one round"
    noise = "" if settings.privacy.epsilon is None else " with noise,"
    if settings.privacy.guarded and settings.schedule == "joint" and method.sums:
        yield from _tensors(f"{when},{noise} masked for a secure sum,", first, width=8)
    else:
        yield from _tensors(f"{when},{noise or ' mean losses and'}", first)
    yield from _tensors("With the last round also", {k: last[k] for k in last if k not in first})
    if withheld := sorted(site.train.keys() - site.taught):
        floor = f"{site.min_class_size} patients"
        yield f"Counted but not learnt from, as under {floor}: {', '.join(withheld)}"


def _scoring(site: protocol.Description, method: Method[Any]) -> Iterator[str]:
    settings = method.settings
    task, privacy = TASKS[settings.task], settings.privacy
    classes = sorted(privacy.classes)
    scope = protocol.Scope(sites=[site.site], groups=[site.site], classes=classes)
    tallies = task.tallies(settings, scope, 0 if settings.positive else None)
    how = "rounded" if privacy.epsilon is None else "with noise"

    def exact(split: str, header: type[protocol.Header]) -> str:
        fields = ", ".join(header.model_fields)
        return f"After each stage, exact sums over the {split} cases: {fields}"

    def tables(when: str, split: str, forms: Forms, masked: str = "") -> list[str]:
        shapes = ", ".join(shape_lines({name: form.shape for name, form in forms.items()}))
        return [f"{when}, sums over the {split} patients, {how}{masked}: {shapes}"] * bool(forms)

    masked = ", masked for a secure sum"
    if privacy.guarded:
        forms = tallies.for_choice(len(method.candidates())) | tallies.for_thresholds()
        yield from tables("After each stage", "validation", forms, masked)
    else:
        yield exact("validation", releases.ValidationSums(task).header_type)
        if settings.positive:
            yield exact("positive validation", releases.Positives.header_type)
    noise = "" if privacy.epsilon is None else ", with noise"
    yield (
        f"After an update, the old and the new model's score on the validation cases{noise}: "
        f"{', '.join(releases.Review.header_type.model_fields)}"
    )
    if privacy.exact_counts:
        yield exact("test", releases.TestCounts(task).header_type)
        if site.subgroups:
            yield f"Also by each common value of these columns: {', '.join(site.subgroups)}"
        return
    each, last = (tallies.for_test(final=final) for final in (False, True))
    yield from tables("After each stage", "test", each)
    yield from tables("At the end", "test", {k: last[k] for k in last if k not in each})
    yield from tables("At the end", "test", tallies.for_totals(), masked)


def _fields(when: str, header: protocol.Header, besides: Mapping[str, Any] = {}) -> list[str]:
    same = {name for name, value in header if name in besides and besides[name] == value}
    values = header.model_dump(mode="json", exclude=same).items()
    return [f"{when}:", *(f"  {k}: {json.dumps(v, ensure_ascii=False)}" for k, v in values)]


def _tensors(when: str, shapes: Mapping[str, Sequence[int]], width: int = 4) -> list[str]:
    """`width` is the bytes of one number."""
    size = decimal(sum(width * math.prod(shape) for shape in shapes.values()))
    lines = [f"  {line}" for line in shape_lines(shapes)]
    return [f"{when} these tensors ({size}):", *lines] if shapes else []
