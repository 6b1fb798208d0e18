"""Cases of several images, and tables that say which those are without giving labels."""
