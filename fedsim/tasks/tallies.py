"""What a site counts where its exact counts may not leave, and what the server makes of it.

A table has a row for each case. A site takes the mean over each patient's cases, adds those up, and
adds noise or rounds. So every shape here follows from public facts alone.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim.metrics.subgroups import FEWEST_IN_GROUP
from fedsim.privacy.curator import Floats
from fedsim.protocol import Counts, Holdings, Scope
from fedsim.settings.sections import Settings
from fedsim.tasks.base import Answers, Validation

MERITS = "merits"
"""The one table that holds no counts."""
STRANGENESS = "strangeness"
_CLEARLY = 3.0
"""Deviations of its noise, for a row that nobody expected to be believed."""


class Form(NamedTuple):
    shape: tuple[int, ...]
    bound: float
    """On the length of one patient's row."""
    weight: float = 1.0
    """Its claim on the budget of a reply, beside the other tables'."""


class Tallied(NamedTuple):
    """A table as the server gets it."""

    counts: Floats
    variance: float
    """Of each count, through noise and rounding."""

    def kept(self, names: Sequence[str], expected: Sequence[str]) -> dict[str, NDArray[np.int64]]:
        """The rows of the `expected` names, and of others that cannot be mere noise."""
        rows = self.counts.reshape(len(names), -1)
        least = _CLEARLY * np.sqrt(self.variance * rows.shape[1])
        return {
            name: row.clip(min=0).round().astype(np.int64)
            for name, row in zip(names, rows, strict=True)
            if row.clip(min=0).any() and (name in expected or row.sum() > least)
        }


Forms = dict[str, Form]
Tables = dict[str, NDArray[Any]]


class Tallies(ABC):
    """For one model. `flagged_from` is its screening threshold, as a bin, if it has one."""

    def __init__(self, settings: Settings, scope: Scope, flagged_from: int | None = None) -> None:
        self.settings, self.flagged_from = settings, flagged_from
        self.listed, self.classes = list(settings.privacy.classes), scope.classes

    def for_choice(self, candidates: int) -> Forms:
        """What is summed over all sites' validation cases, to choose among the `options`."""
        options = len(self.options(candidates))
        return {MERITS: Form((options,), math.sqrt(options) / 4)} if options > 1 else {}

    def choice_tables(self, answers: Answers, site: Holdings, candidates: int) -> Tables:
        merits = self.merits(answers, site, candidates)
        return {MERITS: merits - merits.mean(1, keepdims=True)}

    def choice(self, totals: Mapping[str, Tallied], candidates: int) -> Validation:
        """Server: the first option, unless another leads it by more than the noise."""
        options = self.options(candidates)
        if MERITS not in totals:
            return options[0]
        merits, variance = totals[MERITS]
        return options[merits.argmax() if merits.max() - merits[0] > math.sqrt(2 * variance) else 0]

    def for_test(self, *, final: bool) -> Forms:
        """`for_sites`; and at a run's end the same for each listed value of each column."""
        forms, columns = self.for_sites(), self.settings.subgroups if final else ()
        values = len(self.settings.privacy.subgroup_values)
        return forms | {
            f"{name}/{column}": Form((values, *form.shape), form.bound, form.weight / len(columns))
            for (name, form), column in product(forms.items(), columns)
        }

    def with_subgroups(self, tables: Tables, cells: Mapping[str, Sequence[str]]) -> Tables:
        """Site: `cells` has each case's listed value in each column, or a blank."""
        listed = list(self.settings.privacy.subgroup_values)
        parted = dict(tables)
        for name, (column, values) in product(self.for_sites(), cells.items()):
            members = np.array(values, str)[:, None] == listed
            parted[f"{name}/{column}"] = np.einsum("nv,n...->nv...", members, tables[name])
        return parted

    def tested(self, tables: Mapping[str, Tallied], site: Holdings) -> dict[str, Any]:
        """Server: the fields of the task's `tested`."""
        names, values = self.for_sites(), self.settings.privacy.subgroup_values
        subgroups: dict[str, dict[str, Counts]] = {}
        for column in (c for c in self.settings.subgroups if f"outcomes/{c}" in tables):
            own = {name: tables[f"{name}/{column}"] for name in names}
            there, subgroups[column] = own["outcomes"].kept(values, ()), {}
            for value, place in ((value, values.index(value)) for value in there):
                group = self.counts({n: Tallied(t[place], v) for n, (t, v) in own.items()}, site)
                if group.cases >= FEWEST_IN_GROUP:
                    subgroups[column][value] = group
        whole = self.counts({name: tables[name] for name in names}, site)
        return dict(whole) | {"subgroups": subgroups}

    @abstractmethod
    def options(self, candidates: int) -> list[Validation]:
        """What calibration may choose. The first serves unless another is clearly better."""

    @abstractmethod
    def merits(self, answers: Answers, site: Holdings, candidates: int) -> Floats:
        """Site: [cases, options] on validation cases, between about -1 and 1."""

    def for_thresholds(self) -> Forms:
        """What is summed over all sites' validation cases, once the candidate is chosen."""
        from fedsim.statistics.familiarity import BINS  # It loads torch.

        # Noise would drown the few strangest cases, from which that threshold comes.
        noisy = self.settings.privacy.epsilon is not None
        return self._own_thresholds() | ({} if noisy else {STRANGENESS: Form((BINS,), 1.0)})

    def _own_thresholds(self) -> Forms:
        return {}

    @abstractmethod
    def threshold_tables(self, answers: Answers) -> Tables:
        """Site: the task's own. It asks for every case's answer once."""

    def thresholds(self, totals: Mapping[str, Tallied]) -> dict[str, Any]:
        """Server: what the stage's record keeps of those."""
        return {}

    @abstractmethod
    def for_sites(self) -> Forms:
        """What the server learns of each site's test cases, first of all their `outcomes`."""

    def for_totals(self) -> Forms:
        """What it learns at the end, and only as a sum over the sites."""
        return {}

    @abstractmethod
    def test_tables(self, answers: Answers) -> Tables:
        """Site: for both."""

    @abstractmethod
    def counts(self, tables: Mapping[str, Tallied], site: Holdings) -> Counts:
        """Server: the nearest whole counts that could be true."""

    def totals(self, totals: Mapping[str, Tallied]) -> dict[str, Any]:
        """Server: fields of `Counts` that hold for all sites together."""
        return {}
