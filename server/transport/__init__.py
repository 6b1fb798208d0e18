"""How the server reaches sites: through Flower's grid, or one inside this process."""
