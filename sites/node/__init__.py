"""A site as a node of its own."""
