"""A site's cache folder. It holds patient data, so it lies outside the workspace."""

__all__ = ["entry", "folder", "shards"]
