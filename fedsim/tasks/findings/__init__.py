"""Several findings for an image, each of them present, absent or unknown."""
