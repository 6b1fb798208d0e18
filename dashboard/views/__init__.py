"""What each page says, as blocks. Nothing here knows Streamlit."""
