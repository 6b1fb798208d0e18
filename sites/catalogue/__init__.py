"""Which cases a site lists in its tables, folders and DICOM tags. No pixel is decoded here."""

__all__ = [
    "aliases",
    "case",
    "federation",
    "files",
    "pacs",
    "patients",
    "spec",
    "studies",
    "survey",
    "tables",
    "values",
]
