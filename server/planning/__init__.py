"""What a run is to do: what was asked for, the order of the sites, and their turns."""

__all__ = ["change", "deployable", "lineage", "options", "plan", "schedules"]
