"""Start, resume and repeat runs, and let sites join or withdraw."""
