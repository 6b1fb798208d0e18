"""Choices that live in the page's address, so that a view can be shared."""

from collections.abc import Callable, Mapping

import streamlit as st


def choose(
    name: str,
    label: str,
    options: Mapping[str, str],
    widget: Callable[..., object] = st.selectbox,
    **look: object,
) -> str:
    """The option that the address names, or else the first. `options` maps each to its title.

    Only a select box shows its titles as plain text, so only it may be given users' names.
    """

    def follow() -> None:
        st.query_params[name] = st.session_state[name]

    asked = st.query_params.get(name)
    chosen = asked if asked is not None and asked in options else next(iter(options))
    if chosen != asked:
        st.query_params[name] = chosen
    st.session_state[name] = chosen
    widget(label, list(options), format_func=options.get, key=name, on_change=follow, **look)
    return chosen
