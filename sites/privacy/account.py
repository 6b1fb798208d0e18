"""What a site has spent of its privacy budget. A release is on disk here before it can leave.

Each run gets an *allowance*, its own epsilon, which it shares with the runs that come from it by a
site's joining or withdrawing. Those keep every patient in one split, so within an allowance each
split may spend all of it. So may the new patients of each update, who form a *cohort* of their own.
Allowances add up, since another run may split the patients otherwise.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from filelock import FileLock
from pydantic import BaseModel

from fedsim.errors import InputError
from fedsim.privacy.accountant import cost_of, epsilon_of
from fedsim.privacy.curator import Curator
from fedsim.privacy.guarantee import budget_text
from fedsim.settings.sections import PrivacySettings
from sites.cache.entry import Entry
from sites.catalogue.case import SPLITS, Split
from sites.errors import DataChangedError
from sites.privacy.policy import Policy

if TYPE_CHECKING:
    from fedsim.tensors import Tensors

Whose = Split | Literal["all"]
FILE_NAME = "account.json"

_SLACK = 1e-9
_LEAST_EPSILON = 0.1


class BudgetError(InputError):
    def __init__(self, message: str, left: float) -> None:
        super().__init__(message)
        self.left = left
        """The highest epsilon that a new run could have."""


class AllowanceError(InputError):
    """A run asks again for what it has had, and has nothing left to pay with."""


class AccountError(InputError):
    """The account cannot be read, so nothing may leave."""


class Charge(BaseModel):
    step: str
    kind: str
    patients: Whose
    cost: float
    cohorts: tuple[int, int] = (1, 1)
    """The first and the last whose patients it bore on."""


class Allowance(BaseModel):
    epsilon: float
    delta: float
    cost: float
    data: list[str]
    """The fingerprints of its cases and their split: as they were, and after any were removed."""
    charges: list[Charge] = []
    cohort_of: dict[str, int] = {}
    """By hashed patient or image, for all after the first. Two updates of one run share it."""

    def spent_on(self, patients: Whose, cohorts: tuple[int, int] = (1, 1)) -> float:
        """The most that any one of these patients has spent."""
        return max(
            math.fsum(
                each.cost
                for each in self.charges
                if each.patients in (split, "all") and each.cohorts[0] <= cohort <= each.cohorts[1]
            )
            for split in (SPLITS if patients == "all" else [patients])
            for cohort in range(cohorts[0], cohorts[1] + 1)
        )

    @property
    def spent(self) -> float:
        return self.spent_on("all", (1, max([1, *(each.cohorts[1] for each in self.charges)])))

    @property
    def open_cohort(self) -> int:
        """The one that new patients join: the first that has taught nothing."""
        return 1 + max([1, *(c.cohorts[1] for c in self.charges if c.patients == "train")])


class _Book(BaseModel):
    format: Literal[1] = 1
    allowances: dict[str, Allowance] = {}


class _Fields(BaseModel):
    fields: dict[str, Any]


class Said(NamedTuple):
    fields: dict[str, Any]
    tensors: "Tensors"


class Ask(NamedTuple):
    """One release. Whatever asks for the same `step` again gets what was said before."""

    step: str
    kind: str
    patients: Whose
    share: float
    """Of what the allowance has left for these patients."""
    cohorts: tuple[int, int] = (1, 1)


class Receipt(NamedTuple):
    origin: str
    charge: Charge
    repeated: bool


@dataclass(frozen=True)
class Account:
    folder: Path
    policy: Policy

    def allowances(self) -> dict[str, Allowance]:
        """By the run that opened each."""
        if book := self._book.record(_Book):
            return book.allowances
        if self._book.path.exists():
            raise AccountError(
                f"{self._book.path} is damaged, so this site cannot tell what it has spent. "
                "Restore it from a backup."
            )
        return {}

    def spent(self, origin: str | None = None) -> float:
        """As an epsilon at the site's delta: by one allowance, or by all."""
        chosen = (own for run, own in self.allowances().items() if origin in (None, run))
        return epsilon_of(math.fsum(own.spent for own in chosen), self.policy.delta)

    def left(self, delta: float, besides: str | None = None, less: float = 0.0) -> float | None:
        """The highest epsilon that a new run could have. None if the site sets no limit."""
        if (room := self._room(besides)) == math.inf:
            return None
        epsilon = math.floor(100 * epsilon_of(room - less, delta) + 1e-4) / 100
        return epsilon if epsilon >= _LEAST_EPSILON else 0.0

    def check_room(self, origin: str, run: PrivacySettings) -> None:
        """Raise unless the whole of the run's allowance fits beside the others."""
        own = self.allowances().get(origin)
        if (own.cost if own else _cost(run)) > self._room(origin) * (1 + _SLACK):
            left, policy = self.left(run.delta, origin) or 0.0, self.policy
            raise BudgetError(
                f"The run asks for epsilon {run.epsilon:g}, and this site's privacy budget "
                f"({budget_text(policy.epsilon or 0, policy.delta)}) has {left:g} left. Only the "
                "hospital can raise it, under [privacy] in its site.toml.",
                left,
            )

    def check_data(self, origin: str, data: list[str]) -> None:
        """`data` are the fingerprint of the cases, and those that they had before."""
        if (own := self.allowances().get(origin)) and {*own.data}.isdisjoint(data):
            raise DataChangedError(
                f"The site's cases or their split are not those on which run {origin} has spent."
            )

    def recall(self, origin: str, step: str) -> tuple[Said, Receipt] | None:
        if not (charge := self.charge_for(origin, step)):
            return None
        fields, tensors = self._reply(step, "json").record(_Fields), self._reply(step).tensors()
        if fields is None or tensors is None:
            raise AccountError(
                f"A reply that this site has sent is missing from {self.folder}, and may not be "
                "made again with fresh noise. Restore that folder from a backup."
            )
        return Said(fields.fields, tensors), Receipt(origin, charge, repeated=True)

    def charge_for(self, origin: str, step: str) -> Charge | None:
        own = self.allowances().get(origin)
        return next((each for each in own.charges if each.step == step), None) if own else None

    def release(
        self,
        origin: str,
        run: PrivacySettings,
        data: list[str],
        ask: Ask,
        work: Callable[[Curator], Said],
    ) -> tuple[Said, Receipt]:
        """What `work` says, paid for. If it fails, nothing is spent."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(self.folder / "lock"):
            self.check_data(origin, data)
            if before := self.recall(origin, ask.step):
                return before
            self.check_room(origin, run)
            allowances = self.allowances()
            opened = Allowance(epsilon=run.epsilon or 0, delta=run.delta, cost=_cost(run), data=[])
            own = allowances.setdefault(origin, opened)
            spent = own.spent_on(ask.patients, ask.cohorts)
            if own.cost - spent <= _SLACK * own.cost:
                raise AllowanceError(
                    f"Run {origin} has spent its epsilon on the patients of this {ask.kind}, and "
                    "asks for another."
                )
            curator = Curator(ask.share * (own.cost - spent))
            said = work(curator)
            charge = Charge.model_validate(ask._asdict() | {"cost": curator.spent})
            own.charges.append(charge)
            own.data = sorted({*own.data, *data})
            self._reply(ask.step, "json").save_record(_Fields(fields=said.fields))
            self._reply(ask.step).save_tensors(said.tensors)
            self._book.save_record(_Book(allowances=allowances))
            return said, Receipt(origin, charge, repeated=False)

    def enrol(self, origin: str, patients: Sequence[Collection[str]]) -> tuple[int, list[int]]:
        """The open cohort, and that of each patient, who is known by any of their keys.

        Those that no update of this run has met before join the open one, for good.
        """
        with FileLock(self.folder / "lock"):
            if not (own := (allowances := self.allowances()).get(origin)):
                raise AccountError(f"{self.folder} has no record of run {origin}.")
            known, opened = own.cohort_of, own.open_cohort
            cohorts = [min(known.get(key, opened) for key in keys) for keys in patients]
            for keys, cohort in zip(patients, cohorts, strict=True):
                known |= dict.fromkeys(keys, cohort)
            self._book.save_record(_Book(allowances=allowances))
            return opened, cohorts

    def _room(self, besides: str | None) -> float:
        if self.policy.epsilon is None:
            return math.inf
        others = (own.spent for run, own in self.allowances().items() if run != besides)
        return max(cost_of(self.policy.epsilon, self.policy.delta) - math.fsum(others), 0.0)

    @property
    def _book(self) -> Entry:
        return Entry(self.folder, FILE_NAME)

    def _reply(self, step: str, suffix: str = "safetensors") -> Entry:
        return Entry(self.folder, f"replies/{step}.{suffix}")


def budget_after(account: Account, origin: str, run: PrivacySettings) -> float | None:
    """`Account.left`, once this run has spent all its allowance."""
    return account.left(run.delta, besides=origin, less=_cost(run))


def forecast(account: Account, run: PrivacySettings) -> str:
    """What a new run would spend and leave. Raises as that run would be refused."""
    policy = account.policy
    policy.check(run)
    if run.epsilon is None:
        return "This run adds no noise, which this site allows. It has no privacy guarantee."
    account.check_room("", run)
    spends = f"This run would spend {budget_text(run.epsilon, run.delta)}"
    if policy.epsilon is None:
        return f"{spends}. This site sets no limit."
    after = budget_after(account, "", run)
    rest = f"Another could then have epsilon {after:g}." if after else "Nothing would then be left."
    return (
        f"{spends}. This site's budget for all runs is {budget_text(policy.epsilon, policy.delta)}"
        f", of which epsilon {account.left(run.delta):g} is left. {rest}"
    )


def _cost(run: PrivacySettings) -> float:
    if run.epsilon is None:
        raise ValueError("a run without noise has no cost")
    return cost_of(run.epsilon, run.delta)
