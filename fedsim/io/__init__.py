"""What fedsim writes to disk: model folders, spreadsheets, and whole files."""

__all__ = ["export", "files", "names", "paths", "spreadsheets"]
