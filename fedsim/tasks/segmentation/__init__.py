"""An outline of each structure in an image."""
