"""Use a trained model on new images, on the machine where they lie. Nothing is sent or cached."""

__all__ = ["answer", "evaluate", "inputs", "predict", "prevalence", "trained"]
