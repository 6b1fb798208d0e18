"""`fedsim finish`: a hospital completes a shared private model on its own exact data."""
