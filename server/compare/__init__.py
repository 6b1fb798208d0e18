"""`fedsim compare`: many runs, and what they say together."""
