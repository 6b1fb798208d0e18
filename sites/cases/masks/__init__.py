"""Read masks, and work out what their values mean."""
