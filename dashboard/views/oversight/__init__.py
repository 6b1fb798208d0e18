"""A model beyond its own tests: where it comes from, new images, and new hospitals."""
