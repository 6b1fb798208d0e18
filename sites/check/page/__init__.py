"""`fedsim check --html`: each site's data as one page, with images as the model will see them."""
