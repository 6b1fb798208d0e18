"""What a hospital lets leave. It stands in the hospital's own file, which no run can change."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, StrictBool, field_validator, model_validator

from fedsim.errors import InputError
from fedsim.privacy.guarantee import budget_text
from fedsim.settings.sections import DEFAULT_DELTA, DEFAULT_EPSILON, Delta, Epsilon, PrivacySettings


class NoNoiseError(InputError):
    """A run asks for no noise, and the site has a budget."""


class ExactCountsError(InputError):
    """A run asks for counts that may describe fewer patients than the site's floor."""


class Policy(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    epsilon: Epsilon = DEFAULT_EPSILON
    """For each patient, over all runs together. None allows runs without noise."""
    delta: Delta = DEFAULT_DELTA
    exact_counts: StrictBool = False
    account: Path = Path("account")
    """The folder that records what was spent."""

    @field_validator("account")
    @classmethod
    def _a_folder_of_its_own(cls, account: Path) -> Path:
        if not account.name:
            raise ValueError('privacy.account must name a folder, such as "account"')
        return account

    @model_validator(mode="after")
    def _no_way_round(self) -> Self:
        if self.exact_counts and self.epsilon is not None:
            raise ValueError(
                "exact counts would get round any budget, so privacy.exact_counts = true needs "
                'epsilon = "none"'
            )
        return self

    def check(self, run: PrivacySettings) -> None:
        where = "under [privacy] in its site.toml"
        if self.epsilon is not None and run.epsilon is None:
            raise NoNoiseError(
                "The run asks for no noise, and this site has a privacy budget "
                f"({budget_text(self.epsilon, self.delta)}). Only the hospital can give that up, "
                f'with epsilon = "none" {where}.'
            )
        if run.exact_counts and not self.exact_counts:
            raise ExactCountsError(
                "The run asks for exact counts, which can describe a single patient. Only the "
                f'hospital can allow that, with epsilon = "none" and exact_counts = true {where}.'
            )


OF_A_SIMULATION = Policy(epsilon=None, exact_counts=True)
"""Its user holds all the data, so a simulated site does what the run asks."""
