"""The workspace: a database of runs, and their tensors as files. Nothing here imports torch."""
