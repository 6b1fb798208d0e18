"""Blocks on the screen. No name reaches an element in which Streamlit renders Markdown."""

from collections.abc import Iterable
from functools import partial

import streamlit as st

from dashboard.blocks import Block, Chart, Columns, Command, Table
from dashboard.downloads import table_csv
from dashboard.markup import markup


def draw(blocks: Iterable[Block], run_id: str = "") -> None:
    for block in blocks:
        match block:
            case Chart(description, chart):
                width = chart.width if isinstance(getattr(chart, "width", None), int) else None
                st.altair_chart(chart, width=width, alt=description)
            case Columns(columns):
                for column, inside in zip(
                    st.columns(len(columns), gap="large"), columns, strict=True
                ):
                    with column:
                        draw(inside, run_id)
            case Command(line):
                st.code(line, language=None, wrap_lines=True)
            case Table():
                _table(block, run_id)
            case _:
                st.html(str(markup(block)))


def _table(table: Table, run_id: str) -> None:
    with st.container(gap=None, horizontal_alignment="right"):
        if table.shown:
            st.html(str(markup(table)))
        st.download_button(
            "Download CSV",
            partial(table_csv, table),
            file_name=f"{run_id}-{table.name}.csv",
            mime="text/csv",
            key=f"csv-{table.name}",
            on_click="ignore",
            type="tertiary",
            icon=":material/download:",
        )
