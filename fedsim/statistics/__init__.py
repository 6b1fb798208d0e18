"""Sums that add up across sites, and what is solved from them in closed form."""
