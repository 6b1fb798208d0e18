"""The one training loop, and the losses and fusion that methods feed it with."""

__all__ = ["contrast", "fusion", "loop", "noisy", "optimiser", "routing"]
