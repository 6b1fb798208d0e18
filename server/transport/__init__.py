"""How the server reaches sites: through Flower's grid, or one inside this process."""

__all__ = ["averaging", "local_grid", "messenger"]
