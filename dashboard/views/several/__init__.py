"""Pages that read more than one run."""
