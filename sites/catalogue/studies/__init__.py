"""What a study asks of a site beyond labels: which images are one case, and subgroups."""
