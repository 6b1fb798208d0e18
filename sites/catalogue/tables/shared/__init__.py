"""One table for all hospitals, with a column that says whose each row is."""
