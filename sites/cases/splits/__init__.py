"""Which patients train, validate and test. docs/reference/splits.md has the rules."""
