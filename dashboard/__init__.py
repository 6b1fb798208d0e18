"""The Streamlit dashboard. It reads reports, and computes no metric.

Imports go one way: app and serve, screen, render, views, charts, runs, reading, wording, blocks.
"""
