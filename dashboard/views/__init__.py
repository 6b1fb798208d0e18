"""What each page says, as blocks. Nothing here knows Streamlit."""

__all__ = [
    "forgetting",
    "hospital",
    "inside",
    "oversight",
    "overview",
    "sent",
    "several",
    "state",
    "study",
]
