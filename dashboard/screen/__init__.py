"""Blocks in Streamlit. Nothing else in the dashboard draws on the screen."""

__all__ = ["frame"]
