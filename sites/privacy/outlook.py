"""What a hospital is told before a run: what it would spend, and where noise serves it badly."""

from collections.abc import Mapping
from typing import Any

from fedsim.errors import InputError, first_few
from fedsim.privacy.guarantee import budget_text
from fedsim.settings.sections import PrivacySettings
from sites.cases.manifest import Manifest
from sites.privacy.account import Account, budget_after, forecast

FEW_PATIENTS = 100
NO_CLASS_LIST = (
    "The settings have no privacy.classes, and a deployed run cannot start without that list of "
    "the federation's classes. The server's operator gives it."
)


def spending(account: Account, run: PrivacySettings) -> dict[str, Any]:
    """`forecast` as a `statement`, with its figures. A refusal is a statement too."""
    policy, left, after, refused = account.policy, None, None, False
    try:
        if policy.epsilon is not None:
            left = account.left(run.delta)
        statement = forecast(account, run)
        after = None if run.epsilon is None else budget_after(account, "", run)
    except InputError as error:
        statement, refused = str(error), True
    return _outlook(account, run, left, after, statement) | {"refused": refused}


def spending_by_default(account: Account, run: PrivacySettings) -> dict[str, Any]:
    """The same for every hospital of a federation, whose `account` is new."""
    policy = account.policy
    budget = f"each hospital's default budget ({budget_text(policy.epsilon or 0, policy.delta)})"
    if (run.epsilon, run.delta, run.exact_counts) == (policy.epsilon, policy.delta, False):
        # This needs no accountant, which takes seconds to load.
        statement = f"Deployed, a run would spend all of {budget}, and no other could follow."
        return _outlook(account, run, policy.epsilon, 0.0, statement) | {"refused": False}
    found = spending(account, run)
    if found["refused"]:
        statement = f"Deployed, this run would be refused by default. {found['statement']}"
    else:
        after = found["left_after"]
        rest = f"Another could then have epsilon {after:g}." if after else "No other could follow."
        spends = budget_text(run.epsilon or 0, run.delta)
        statement = f"Deployed, this run would spend {spends} of {budget}. {rest}"
    return found | {"statement": statement}


def cautions(sites: Mapping[str, Manifest]) -> list[str]:
    """For a run with noise."""
    patients = {name: len({case.patient for case in own.cases}) for name, own in sites.items()}
    unnamed = {name: sum(not case.patient_id for case in own.cases) for name, own in sites.items()}
    found = []
    if few := [f"{name} ({n})" for name, n in patients.items() if n < FEW_PATIENTS]:
        found.append(
            f"Noise drowns most of what a site teaches with under {FEW_PATIENTS} patients: "
            f"{first_few(few, 12)}. Its budget is spent all the same."
        )
    if lacking := [f"{name} ({n})" for name, n in unnamed.items() if n]:
        found.append(
            f"Cases have no patient id at {first_few(lacking, 12)}. The guarantee is then for each "
            "image or study, and weaker for a patient with several. Give each a patient_id in a "
            "table."
        )
    return found


def _outlook(
    account: Account, run: PrivacySettings, left: float | None, after: float | None, statement: str
) -> dict[str, Any]:
    return {
        "epsilon": run.epsilon,
        "delta": None if run.epsilon is None else run.delta,
        "budget": account.policy.model_dump(include={"epsilon", "delta"}),
        "left": left,
        "left_after": after,
        "statement": statement,
    }
