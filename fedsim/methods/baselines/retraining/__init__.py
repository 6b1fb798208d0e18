"""Baselines that train one model again at each site, and guard what it knew."""
