"""One site on its own machine, joined to a server over the network."""

__all__ = ["rehearsal", "sent", "service"]
