"""Use, finish or audit a trained model, on the machine where the images lie. Nothing is sent."""

__all__ = [
    "answer",
    "audit",
    "evaluate",
    "finish",
    "inputs",
    "monitor",
    "portable",
    "predict",
    "prevalence",
    "trained",
]
