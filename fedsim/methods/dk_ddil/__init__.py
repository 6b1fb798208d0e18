"""DK-DDIL: an adapter for each site, which inherits from those before it."""
