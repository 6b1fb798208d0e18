"""The seven sources of skin images that the DK-DDIL paper takes in turn."""
