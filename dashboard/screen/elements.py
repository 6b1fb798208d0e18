"""Blocks on the screen. No name reaches an element in which Streamlit renders Markdown."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import streamlit as st

from dashboard.blocks import Block, Chart, Columns, Command, Table
from dashboard.render.formats import markup, table_csv


def draw(blocks: Iterable[Block], prefix: str = "", about: Mapping[str, str] | None = None) -> None:
    """A table's file gets a name that begins with `prefix`, and the columns of `about`."""
    for block in blocks:
        match block:
            case Chart(description, chart):
                own = isinstance(getattr(chart, "width", None), int)
                st.altair_chart(chart, width="content" if own else None, alt=description)
            case Columns(columns):
                for column, inside in zip(
                    st.columns(len(columns), gap="large"), columns, strict=True
                ):
                    with column:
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
