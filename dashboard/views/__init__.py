"""What each page says, as blocks. Nothing here knows Streamlit."""

__all__ = ["comparison", "forgetting", "hospital", "inside", "overview", "sent", "state"]
