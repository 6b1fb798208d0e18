"""What the programs around the science share: keys, processes, addresses and the console."""

__all__ = ["addresses", "console", "keys", "processes", "sources"]
