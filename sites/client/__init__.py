"""The Flower ClientApp: a site's answers, and the one way by which they leave."""

__all__ = ["app", "guarded", "kit", "ledger", "releases", "scoring", "site"]
