"""What a run's settings promise, in the words of every report, page and model card."""

from collections.abc import Mapping
from typing import Any

from fedsim.settings.sections import PrivacySettings


def guarantee(settings: Mapping[str, Any]) -> dict[str, Any]:
    """From a run's stored settings, with a `statement` on its model and one on its `counts`."""
    privacy = PrivacySettings.model_validate(settings.get("privacy", {}))
    noisy = privacy.epsilon is not None
    return {
        "epsilon": privacy.epsilon,
        "delta": privacy.delta if noisy else None,
        "exact_counts": privacy.exact_counts,
        "statement": _on_the_model(privacy),
        "counts": _on_the_counts(privacy),
    }


def budget_text(epsilon: float, delta: float) -> str:
    return f"epsilon {epsilon:.3g}, delta {delta:g}"


def _on_the_model(privacy: PrivacySettings) -> str:
    if privacy.epsilon is None:
        return (
            "No privacy guarantee: no noise was added, so the model may show whether a patient's "
            "image was learnt from."
        )
    return (
        f"The model has differential privacy at {budget_text(privacy.epsilon, privacy.delta)} for "
        "each patient of a hospital, or for each image without a patient id."
    )


def _on_the_counts(privacy: PrivacySettings) -> str | None:
    if privacy.exact_counts:
        exposed = "The test scores are exact, and that guarantee does not cover them."
        return None if privacy.epsilon is None else exposed
    how = "were rounded" if privacy.epsilon is None else "carry noise, within that guarantee"
    return (
        f"The hospitals' counts {how}, so scores are estimates in which each patient counts once. "
        "The intervals allow for that."
    )
