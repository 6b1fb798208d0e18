"""Use or finish a trained model, on the machine where the images lie. Nothing is sent."""

__all__ = ["answer", "evaluate", "finish", "inputs", "predict", "prevalence", "trained"]
