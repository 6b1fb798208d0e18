"""Cut one site into several."""
