"""Say by month whether a hospital's new images still suit a model."""
