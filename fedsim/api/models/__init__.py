"""The functions that hand a model on, and use it."""
