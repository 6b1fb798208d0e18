"""A site's cases as they are decoded, fingerprinted and split."""

__all__ = [
    "history",
    "intensities",
    "likeness",
    "manifest",
    "masks",
    "reading",
    "regions",
    "splits",
    "state",
]
