"""The running server: Flower's SuperLink, the gateway before it, and its control port."""
