"""Blocks as HTML. `Markup.format` escapes what it is given, so names stay text."""

from collections.abc import Iterable
from importlib.resources import files

from markupsafe import Markup
from rich.filesize import decimal

from dashboard.blocks import (
    Byline,
    Cell,
    Command,
    Count,
    Figures,
    Heading,
    Lead,
    Note,
    Notice,
    Score,
    Sentences,
    Size,
    Swatch,
    Table,
    Written,
)
from dashboard.wording import amount, bounds, remark, stamps


def style(*sheets: str) -> Markup:
    rules = (files("dashboard").joinpath("styles", name).read_text("utf-8") for name in sheets)
    return Markup("<style>{}</style>").format(Markup("".join(rules)))


def markup(block: Written) -> Markup:
    match block:
        case Byline(facts):
            line, marks = " \N{MIDDLE DOT} ".join(facts), _each("<b>{}</b> ", stamps(block))
            return Markup('<p class="fs-byline">{}<span>{}</span></p>').format(marks, line)
        case Heading(text):
            return Markup('<h2 class="fs-heading">{}</h2>').format(text)
        case Sentences(lines):
            return Markup('<ul class="fs-sentences">{}</ul>').format(_each("<li>{}</li>", lines))
        case Lead(text):
            return Markup('<p class="fs-lead">{}</p>').format(text)
        case Note(text):
            return Markup('<p class="fs-note">{}</p>').format(text)
        case Notice(tone, text):
            role = "status" if tone == "info" else "alert"
            return Markup('<p class="fs-notice fs-{}" role="{}">{}</p>').format(tone, role, text)
        case Command(line):
            return Markup("<pre>{}</pre>").format(line)
        case Figures(cells):
            pair = Markup("<div><dt>{}</dt><dd>{}</dd></div>")
            pairs = (pair.format(title, _cell(cell)) for title, cell in cells.items())
            return Markup('<dl class="fs-figures">{}</dl>').format(Markup().join(pairs))
        case Table():
            return _table(block)


def _table(table: Table) -> Markup:
    rows = (
        Markup('<th scope="row">{}</th>').format(_cell(first))
        + _each("<td>{}</td>", map(_cell, others))
        for first, *others in table.rows
    )
    return Markup(
        '<div class="fs-table"><table data-name="{}">'
        "<thead><tr>{}</tr></thead><tbody>{}</tbody></table></div>"
    ).format(table.name, _each('<th scope="col">{}</th>', table.header), _each("<tr>{}</tr>", rows))


def _cell(cell: Cell) -> str:
    match cell:
        case None:
            return "\N{EN DASH}"
        case Score():
            return _score(cell)
        case Count(number, note):
            return Markup("<b>{:,}</b> <small>{}</small>").format(number, note)
        case Swatch(name, colour):
            return Markup('<i class="fs-swatch" style="background:{}"></i>{}').format(colour, name)
        case Size():
            return decimal(cell.bytes, separator="\N{NO-BREAK SPACE}")
        case int():
            return f"{cell:,}"
        case float():
            return f"{cell:.3f}"
        case str():
            return cell


def _score(score: Score) -> Markup:
    plain = score.unsure or score.value is None
    parts = {
        '<span class="fs-unsure">{}</span>' if plain else "<b>{}</b>": amount(score),
        '<small class="fs-interval">{}</small>': bounds(score),
        "<small>{}</small>": remark(score),
    }
    return Markup(" ").join(Markup(tag).format(text) for tag, text in parts.items() if text)


def _each(template: str, items: Iterable[str]) -> Markup:
    return Markup().join(Markup(template).format(item) for item in items)
