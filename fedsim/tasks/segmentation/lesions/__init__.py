"""Lesions found and missed, and volumes: what a site measures, and how it is reported."""
