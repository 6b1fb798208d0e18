"""The Flower ClientApp: a site's answers, and the one way by which they leave."""

__all__ = ["app", "kit", "ledger", "releases", "scoring", "site"]
