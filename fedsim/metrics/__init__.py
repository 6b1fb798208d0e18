"""Scores, computed from counts that sites can send. What is undefined is None."""
