"""An external validation for the terminal, and as text, Markdown, CSV and JSON."""

import io
import json
from collections.abc import Iterator

from rich.console import Console

from fedsim.hosting.console import new_table, plain_console, print_whole
from fedsim.io.spreadsheets import to_csv
from fedsim.tasks import TASKS
from server.compare.results.folder import Folder
from server.compare.results.tables import (
    MEAN,
    bounds_of,
    in_markdown,
    laid_out,
    number_of,
    scores_at_sites,
    short_title,
)
from server.compare.validation.record import CHANGES, MODELS
from server.reporting.reports import Report
from server.reporting.wording import federation_title, with_interval

_MODELS = dict(zip(MODELS, ("Others' model", "Alone", "After joining"), strict=True))
_CHANGES = dict(
    zip(CHANGES, ("Others' minus alone", "Joined minus others'", "Joined minus alone"), strict=True)
)


class ValidationFolder(Folder):
    kind = "validation"
    names = tuple(f"validation.{suffix}" for suffix in ("json", "txt", "md", "csv"))

    def files(self, validation: Report, /) -> dict[str, bytes]:
        texts = json.dumps(validation, indent=2) + "\n", *(f(validation) for f in _WRITERS)
        return {name: text.encode() for name, text in zip(self.names, texts, strict=True)}


def print_validation(validation: Report, console: Console | None = None) -> None:
    wrapped, console = console is None, console or plain_console()
    console.print(f"\n{_title(validation)}", style="bold")
    console.print(" ".join(validation["summary"]), end="\n\n", soft_wrap=not wrapped)
    for table in _tables(validation):
        header, *rows = ([label, *(f" {cell}" for cell in cells)] for label, *cells in table)
        print_whole(console, new_table(header[:1], header[1:], rows))
        console.print()
    console.print(*_paragraphs(validation), sep="\n\n", end="\n\n", soft_wrap=not wrapped)
    console.print(*validation["notes"], sep="\n", soft_wrap=not wrapped)


def _as_text(validation: Report) -> str:
    text = io.StringIO()
    plain = Console(file=text, markup=False, emoji=False, color_system=None, soft_wrap=True)
    print_validation(validation, plain)
    return text.getvalue().lstrip()


def _as_markdown(validation: Report) -> str:
    parts = [f"**{in_markdown(_title(validation))}**", in_markdown(" ".join(validation["summary"]))]
    parts += [laid_out(table, "pipe", in_markdown) for table in _tables(validation)]
    parts += map(in_markdown, [*_paragraphs(validation), *validation["notes"]])
    return "\n\n".join(parts) + "\n"


def _as_csv(validation: Report) -> str:
    """A line for each figure, as a fraction. The site is blank for their mean."""

    def figures(site: Report) -> Iterator[list[str | float | None]]:
        for model in MODELS:
            for name, own in [(None, site[model]), *site[model].get("classes", {}).items()]:
                for key, interval in own["intervals"].items():
                    yield [model, key, name, own[key], *(interval or (None, None)), None]
        for prefix, changes in (("", site), ("shared_", site.get("shared") or {})):
            for key, change in ((key, changes[key]) for key in CHANGES if changes):
                ends = change["difference"], *(change["interval"] or (None, None)), change["p"]
                yield [prefix + key, validation["score"], None, *ends]

    places = [*validation["sites"].items(), (None, validation["mean"])]
    privacy = validation["privacy"]
    marks = int(validation["split_by_image"]), privacy["epsilon"], privacy["delta"]
    header = ["site", "figure", "score", "class", "value", "low", "high", "p", "split_by_image"]
    return to_csv(
        [*header, "epsilon", "delta", "estimated"],
        (
            [name, *line, *marks, int(not privacy["exact_counts"])]
            for name, site in places
            for line in figures(site)
        ),
    )


_WRITERS = _as_text, _as_markdown, _as_csv


def _title(validation: Report) -> str:
    by_image = ", split by image" * validation["split_by_image"]
    return (
        f"{federation_title(validation)}: external validation of {validation['method']}{by_image}"
    )


def _paragraphs(validation: Report) -> list[str]:
    return [" ".join(site["sentences"]) for site in validation["sites"].values()]


def _tables(validation: Report) -> list[list[list[str]]]:
    """The headline, its differences, and then the other scores."""
    places = [*validation["sites"].items(), (MEAN, validation["mean"])]

    def scores(key: str) -> list[list[str]]:
        header = [f"{short_title(key)}, in %", *_MODELS.values()]
        return [header] + [[n, *(with_interval(s[m], key) for m in MODELS)] for n, s in places]

    def cell(change: Report) -> str:
        bounds = f" ({bounds_of('', change['interval'])})" * bool(change["interval"])
        return number_of("", change["difference"], "+") + bounds

    first, *others = scores_at_sites(TASKS[validation["task"]], validation["mean"]["joined"])
    changes = [[name, *(cell(site[key]) for key in CHANGES)] for name, site in places]
    return [scores(first), [["In points", *_CHANGES.values()], *changes], *map(scores, others)]
