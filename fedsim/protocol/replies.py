"""A site's other answers."""

from typing import Annotated, Literal

from pydantic import Field

from fedsim.protocol.base import Count, Digest, Header, Name, Ordinal


class Tally(Header):
    """Counts of patients, with noise or rounded. The tables of a secure sum are not among these."""

    tables: dict[str, list[int]]
    variances: dict[str, Annotated[float, Field(ge=0)]]
    """Of each number in each table, those of a secure sum too."""


class Seed(Header):
    seed: Digest


class Statement(Header):
    """Comes with each reply of a deployed site: its ledger's totals for the run, by kind."""

    messages: dict[Name, Count] = Field(max_length=16)
    bytes: dict[Name, Annotated[int, Field(ge=0)]] = Field(max_length=16)
    epsilon: float | None = Field(ge=0)
    """What the run, and those that it comes from, have spent there."""


class Trained(Header):
    """Comes with the method's tensors. `figures` are means over the round, such as losses."""

    cases: Ordinal
    figures: dict[Name, float] = Field(max_length=64)


class Reviewed(Header):
    """A score of the model before an update, and after it. None if too few patients can tell."""

    metric: Name
    before: float | None = Field(ge=0, le=1)
    after: float | None = Field(ge=0, le=1)
    deviation: float = Field(0.0, ge=0)
    """Of the noise in their difference."""


class Failure(Header):
    """Sent in place of any reply. The details stay in the site's own log."""

    site: Name
    code: Literal[
        "bad_input",
        "data_changed",
        "state_lost",
        "diverged",
        "out_of_memory",
        "bad_request",
        "not_allowed",
        "held_back",
        "needs_noise",
        "exact_counts",
        "over_budget",
        "spent",
        "account",
        "secure_sum",
        "internal",
    ]
    count: Count = 1


class OverBudget(Failure):
    left: float = Field(ge=0)
    """The highest epsilon that the site could give a run."""
