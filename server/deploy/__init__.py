"""Run a federation on Flower's deployment runtime."""
