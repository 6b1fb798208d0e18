"""What a run's settings must have before real hospitals can take part."""

from fedsim.errors import InputError
from fedsim.methods.registry import method_type, refuse_keeping
from fedsim.settings.sections import Settings


def check_deployable(settings: Settings) -> None:
    refuse_keeping(settings.method)
    if method_type(settings.method, settings.task).pools:
        raise InputError(
            f"The method '{settings.method}' brings all images together, which only a simulation "
            "may do. Use 'fedsim run' without --superlink, or choose another method."
        )


def check_public_lists(settings: Settings) -> None:
    privacy, why = settings.privacy, "since the hospitals' own could give away a patient"
    if privacy.guarded and not privacy.classes:
        raise InputError(
            f"The federation must list its classes, {why}. Give them as in "
            """--set 'privacy.classes=["benign", "malignant"]'. A mask with one structure has """
            """the class "foreground"."""
        )
    if settings.subgroups and not (privacy.exact_counts or privacy.subgroup_values):
        raise InputError(
            f"The federation must list the values of its subgroups, {why}. Give them as in "
            """--set 'privacy.subgroup_values=["female", "male"]'."""
        )
