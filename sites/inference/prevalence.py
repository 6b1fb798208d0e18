"""Probabilities for a hospital's own mix of classes, from a model that takes them as equal.

By Bayes' rule, each class's probability is multiplied by its share, and the row is scaled to 1.
"""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsim.errors import InputError, first_few, suggest
from fedsim.io.export import Export
from fedsim.tasks import TASKS


class Prevalence(NamedTuple):
    shares: dict[str, float]
    """In the order of the model's classes. They add up to 1."""
    site: str | None
    """Whose they are. None if the user gave them."""

    def weigh(self, probabilities: ArrayLike) -> NDArray[np.float64]:
        """[..., classes]."""
        weighted = np.asarray(probabilities, dtype=np.float64) * [*self.shares.values()]
        return np.asarray(weighted / weighted.sum(axis=-1, keepdims=True))


def in_words(shares: Mapping[str, float], site: str | None) -> str:
    whose = "the given prevalence" if site is None else f"the prevalence at {site}"
    return f"{whose} ({first_few((f'{c} {100 * s:.3g}%' for c, s in shares.items()), 12)})"


def of_sites(export: Export) -> dict[str, Prevalence]:
    """Of each site that the model has a record of, if its probabilities can be weighted."""
    if _unfit(export):
        return {}
    own = export.manifest
    return {site: _scaled(shares, own.classes, site) for site, shares in own.prevalence.items()}


def choose_prevalence(
    export: Export, site: str | None, given: Mapping[str, float] | None
) -> Prevalence | None:
    """`given` has a share or a count for each class. Among shares, one class may be left out."""
    if site is None and given is None:
        return None
    if site is not None and given is not None:
        raise InputError("Give --site or --prevalence, not both.")
    if reason := _unfit(export):
        raise InputError(f"{reason} Leave out --site and --prevalence.")
    if given is not None:
        return _scaled(_completed(given, export.manifest.classes), export.manifest.classes, None)
    if not (known := of_sites(export)):
        raise InputError(
            "This model does not record its sites' prevalence. Export its run again, or give "
            "--prevalence."
        )
    if site not in known:
        raise InputError(
            f"--site names '{site}', which did not teach this model. {suggest(str(site), known)} "
            "For any other hospital, give --prevalence."
        )
    return known[site]


def parse_prevalence(texts: Sequence[str]) -> dict[str, float]:
    """Each is CLASS=NUMBER, where the number may end in a per cent sign."""
    given = {}
    for text in texts:
        name, sign, number = (part.strip() for part in text.rpartition("="))
        try:
            value = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
        except ValueError:
            sign = ""
        if not (name and sign):
            raise InputError(
                f"--prevalence needs CLASS=SHARE, as in --prevalence malignant=0.05, but got "
                f"'{text}'."
            )
        if name in given:
            raise InputError(f"--prevalence names '{name}' twice. Leave one out.")
        given[name] = value
    return given


def _unfit(export: Export) -> str | None:
    if not TASKS[export.settings.task].has_prevalence:
        return "This model draws masks, and has no probabilities of classes to weight."
    if not export.settings.train.balance_classes:
        return (
            "This model was trained without train.balance_classes, so its probabilities may lean "
            "towards the common classes already."
        )
    return None


def _completed(given: Mapping[str, float], classes: Sequence[str]) -> dict[str, float]:
    for name, value in given.items():
        if name not in classes:
            advice = suggest(str(name), classes)
            raise InputError(f"--prevalence names '{name}', no class of this model. {advice}")
        if not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise InputError(
                f"--prevalence gives {name} {value!r}, but each class needs a number above 0. "
                "Give a small share to one that you never see."
            )
    missing, rest = [name for name in classes if name not in given], 1 - sum(given.values())
    if missing[1:] or (missing and rest < 1e-9):
        raise InputError(
            f"--prevalence lacks {first_few(missing, 12)}. Give every class a share or a count, "
            "or give shares that leave the rest of 1 to a single class."
        )
    return {**given, **dict.fromkeys(missing, rest)}


def _scaled(numbers: Mapping[str, float], classes: Sequence[str], site: str | None) -> Prevalence:
    total = sum(numbers.values())
    return Prevalence({name: float(numbers[name] / total) for name in classes}, site)
