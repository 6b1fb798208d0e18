"""Scoring in a guarded run: from tallies, and from secure sums."""
