"""A dry run: test the connection, and show what would leave, without sending any of it."""

import json
import math
import secrets
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rich.filesize import decimal

from fedsim import protocol
from fedsim.admission import refusals
from fedsim.backbone import find_checkpoint
from fedsim.errors import FedsimError, InputError
from fedsim.hosting.console import plain_console
from fedsim.methods.base import Turn
from fedsim.methods.registry import build_method
from fedsim.methods.resolving import resolve_settings
from fedsim.tasks import TASKS
from sites.cache.folder import cache_folder
from sites.client import releases
from sites.client.kit import FILE_NAME, Kit
from sites.client.site import Site
from sites.node.connection import Connection
from sites.node.sent import shape_lines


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
    request = protocol.Describe(run=f"dry-run-{secrets.token_hex(4)}", settings=values, data={})
    try:
        header = Site(kit, request, settings).answer({}).header
    finally:
        shutil.rmtree(cache / "runs" / request.run, ignore_errors=True)
    site = protocol.Description.model_validate(header)
    for refusal in refusals({site.site: site}, settings, complete=False):
        raise InputError(refusal.text)
    method = build_method(settings, site.software.shape)
    scope = protocol.Scope(sites=[site.site], groups=[site.site], classes=site.taught)
    counts = [site.train[label] for label in site.taught]
    turn = Turn(site.site, 1, 1, site.taught, counts, site.training_cases, scope)
    first, last = (
        releases.Training(method, replace(turn, round=n)).shapes for n in (1, method.rounds)
    )
    lines = [f"In a run of the method '{settings.method}', this would leave.", "", "At the start:"]
    lines += [
        f"  {name}: {json.dumps(value, ensure_ascii=False)}"
        for name, value in site.model_dump(mode="json").items()
    ]
    if clip := site.software.clip:
        lines += _tensors("For zero-shot use", releases.AlignmentSums(method.shape, clip).shapes)
    lines += _tensors(f"In each of {method.rounds} rounds, mean losses and", first)
    lines += _tensors("With the last round also", {k: last[k] for k in last if k not in first})
    for split, release in (("validation", releases.ValidationSums), ("test", releases.TestCounts)):
        fields = release(TASKS[settings.task]).header_type.model_fields
        lines += [f"After each stage, sums over the {split} cases: {', '.join(fields)}"]
    if site.subgroups:
        lines += [f"Also by each common value of these columns: {', '.join(site.subgroups)}"]
    if withheld := sorted(site.train.keys() - site.taught):
        floor = f"{site.min_class_size} patients"
        lines += [f"Counted but not learnt from, as under {floor}: {', '.join(withheld)}"]
    return [*lines, "", f"None of it has been sent. Features would be kept in {cache}."]


def _tensors(when: str, shapes: Mapping[str, Sequence[int]]) -> list[str]:
    size = decimal(sum(4 * math.prod(shape) for shape in shapes.values()))
    lines = [f"  {line}" for line in shape_lines(shapes)]
    return [f"{when} these tensors ({size}):", *lines] if shapes else []
