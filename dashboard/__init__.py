"""The Streamlit dashboard. It reads reports, and computes no metric."""
