"""The parts of the network: a frozen backbone, adapters, and closed-form heads."""
