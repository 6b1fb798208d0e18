"""Blocks and choices on the screen. No name reaches an element that renders Markdown.

Choices live in the page's address, so that a view can be shared. Only a viewer's own choice changes
it. Each change is a step in the browser's history, so writing a default into it would make Back
need two presses.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

import streamlit as st

from dashboard.blocks import Block, Chart, Columns, Command, Notice, Table
from dashboard.render.formats import markup, table_csv

SHOWN = "shown run"
"""The session's key for the run on the screen."""
_OF_ONE_RUN = ("metric", "scope", "against")


def draw(blocks: Iterable[Block], prefix: str = "", about: Mapping[str, str] | None = None) -> None:
    """A table's file gets a name that begins with `prefix`, and the columns of `about`."""
    for block in blocks:
        match block:
            case Chart(description, chart):
                own = isinstance(getattr(chart, "width", None), int)
                st.altair_chart(chart, width="content" if own else None, alt=description)
            case Columns(columns):
                places = st.columns(len(columns), gap="large")
                for place, inside in zip(places, columns, strict=True):
                    with place:
                        draw(inside, prefix, about)
            case Command(line):
                st.code(line, language=None, wrap_lines=True)
            case Table():
                _table(replace(block, about={**(about or {}), **block.about}), prefix)
            case _:
                st.html(str(markup(block)))


def _table(table: Table, prefix: str) -> None:
    with st.container(gap=None, horizontal_alignment="right"):
        if table.shown:
            st.html(str(markup(table)))
        st.download_button(
            "Download CSV",
            partial(table_csv, table),
            file_name=re.sub(r"[^\w.-]+", "_", f"{prefix}-{table.name}.csv"),
            mime="text/csv",
            key=f"csv-{table.name}",
            on_click="ignore",
            type="tertiary",
            icon=":material/download:",
        )


def address() -> dict[str, str]:
    """The present choices, with the run spelt out even where it was shown by default."""
    shown = st.session_state.get(SHOWN)
    return ({"run": shown} if shown else {}) | st.query_params.to_dict()


def go(name: str, value: str) -> None:
    stale = _OF_ONE_RUN if name == "run" else ("against",) if name == "scope" else ()
    st.query_params.from_dict(
        {k: v for k, v in address().items() if k not in stale} | {name: value}
    )


def offer(
    name: str,
    label: str,
    options: Mapping[str, str],
    chosen: str | None,
    widget: Callable[..., object] = st.selectbox,
    **look: object,
) -> None:
    """`options` maps each to its title.

    Only a select box shows its titles as plain text, so only it may be given users' names.
    """

    def follow() -> None:
        if (value := st.session_state[name]) is not None:
            go(name, value)

    st.session_state[name] = chosen
    widget(label, list(options), format_func=options.get, key=name, on_change=follow, **look)


def choose(
    name: str,
    label: str,
    options: Mapping[str, str],
    widget: Callable[..., object] = st.selectbox,
    **look: object,
) -> str | None:
    """The option that the address names, or the first if it names none.

    None if it names an unknown one: another in its place would pass for what was shared.
    """
    asked = st.query_params.get(name, next(iter(options)))
    chosen = asked if asked in options else None
    offer(name, label, options, chosen, widget, **look)
    if chosen is None:
        text = f"The address asks for {name} '{asked}', which this run does not have. Choose above."
        draw([Notice("warning", text)])
    return chosen
