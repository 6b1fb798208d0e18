"""Baselines that steer the top with learned tokens."""
