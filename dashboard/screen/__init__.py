"""Blocks in Streamlit. Nothing else in the dashboard draws on the screen."""
