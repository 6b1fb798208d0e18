"""How sites teach one model. A method is imported only when chosen, as it needs torch."""

__all__ = ["base", "dk_ddil", "own", "registry", "resolving", "returning", "routed"]
