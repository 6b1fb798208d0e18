"""Which patients train, validate and test. docs/splits.md has the rules."""
