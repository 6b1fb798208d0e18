"""What a run's settings promise, in the words of every report, page and model card."""

from collections.abc import Mapping
from typing import Any

from fedsim.settings.sections import PrivacySettings


def guarantee(settings: Mapping[str, Any]) -> dict[str, Any]:
    """From a run's stored settings, with a `statement` on its model and one on its `counts`.

    A run that has no settings yet states nothing.
    """
    privacy = PrivacySettings.model_validate(settings.get("privacy", {}))
    noisy = privacy.epsilon is not None
    return {
        "epsilon": privacy.epsilon,
        "delta": privacy.delta if noisy else None,
        "exact_counts": privacy.exact_counts,
        "statement": _on_the_model(privacy) if settings else None,
        "counts": _on_the_counts(privacy),
    }


def budget_text(epsilon: float, delta: float) -> str:
    return f"epsilon {epsilon:.3g}, delta {delta:g}"


def in_short(stated: Mapping[str, Any]) -> str:
    """A `guarantee`, for a title or a cell."""
    if stated["epsilon"] is None:
        return "no privacy guarantee"
    return f"differential privacy at {budget_text(stated['epsilon'], stated['delta'])}"


def _on_the_model(privacy: PrivacySettings) -> str:
    if privacy.epsilon is None:
        return (
            "No privacy guarantee: no noise was added, so the model may show whether a patient's "
            "image was learnt from."
        )
    return (
        "Noise limits what the model can show about any one patient: it has differential privacy "
        f"at {budget_text(privacy.epsilon, privacy.delta)}, for each patient of a hospital, or for "
        "each image without a patient id."
    )


def _on_the_counts(privacy: PrivacySettings) -> str | None:
    if privacy.exact_counts:
        exposed = "The test scores are exact, so the privacy guarantee does not cover them."
        return None if privacy.epsilon is None else exposed
    how = "rounded their test counts"
    if privacy.epsilon is not None:
        how = "added noise to their test counts"
    return (
        f"Scores and counts are estimates: to protect patients, the hospitals {how}. Each patient "
        "counts once, and the intervals allow for the error. A count of 0 need not mean none."
    )
