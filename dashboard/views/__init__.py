"""What each page says, as blocks. Nothing here knows Streamlit."""

__all__ = ["forgetting", "hospital", "inside", "overview", "sent", "several", "state", "study"]
