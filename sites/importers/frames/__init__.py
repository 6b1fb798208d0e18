"""Tables that a program holds in memory."""
