"""Answers for new images, as rows and as files."""
