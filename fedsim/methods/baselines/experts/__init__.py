"""Baselines that train small adapters, most of them one for each stage."""
