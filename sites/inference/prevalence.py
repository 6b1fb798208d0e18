"""Probabilities for a hospital's own mix of classes.

By Bayes' rule, each class's probability is multiplied by its true share and divided by the share
that the model took for granted, its leaning. Then the row is scaled to 1.
"""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import NamedTuple

from fedsim.errors import InputError, first_few, suggest
from fedsim.io.export import Export, ModelManifest
from fedsim.tasks import TASKS


class Prevalence(NamedTuple):
    shares: dict[str, float]
    """In the order of the model's classes. They add up to 1."""
    site: str | None
    """Whose they are. None if the user gave them."""
    leanings: Mapping[str, Mapping[str, float]]
    """Of the site that the images come from, or of all that they may look like."""

    def weigh(
        self, probabilities: Mapping[str, float], likeness: Mapping[str, float] | None
    ) -> dict[str, float]:
        """`likeness` is the router's weight for each site. With no leaning, classes are equal."""
        sites = dict.fromkeys(self.leanings, 1.0)
        if len(sites) > 1:
            sites = {site: (likeness or {}).get(site, 0.0) for site in sites}
        weighted = {}
        for name, share in self.shares.items():
            leaning = sum(weight * self.leanings[site][name] for site, weight in sites.items())
            weighted[name] = probabilities[name] * share / (leaning or 1)
        return {name: value / sum(weighted.values()) for name, value in weighted.items()}


def in_words(shares: Mapping[str, float], site: str | None) -> str:
    whose = "the given prevalence" if site is None else f"the prevalence at {site}"
    return f"{whose} ({first_few((f'{c} {100 * s:.3g}%' for c, s in shares.items()), 12)})"


def of_sites(manifest: ModelManifest) -> dict[str, Prevalence]:
    """Of each site that the model has a record of."""
    return {
        site: Prevalence(_scaled(shares, manifest.classes), site, {site: manifest.leanings[site]})
        for site, shares in manifest.prevalence.items()
    }


def choose_prevalence(
    export: Export, site: str | None, given: Mapping[str, float] | None
) -> Prevalence | None:
    """`given` has a share or a count for each class. Among shares, one class may be left out."""
    if site is None and given is None:
        return None
    own = export.manifest
    if not (task := TASKS[export.settings.task]).has_prevalence:
        does = "draws masks" if task.has_masks else "judges each finding by itself"
        raise InputError(
            f"This model {does}, and has no probabilities of classes to weight. Leave out "
            "--site and --prevalence."
        )
    if site is not None:
        found = _of_site(own, site)
    elif export.settings.train.balance_classes:
        found = Prevalence({}, None, own.leanings)
    else:
        raise InputError(
            "This model was trained without train.balance_classes, so its probabilities may "
            "lean towards the common classes already. Give --prevalence only together with --site."
        )
    if given is None:
        return found
    return found._replace(shares=_scaled(_completed(given, own.classes), own.classes), site=None)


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


def _of_site(manifest: ModelManifest, site: str) -> Prevalence:
    if site not in manifest.sites:
        raise InputError(
            f"--site names '{site}', which did not teach this model. "
            f"{suggest(site, manifest.sites)} For any other hospital, give --prevalence alone."
        )
    if site not in manifest.prevalence:
        raise InputError(
            f"This model's run did not record the prevalence at {site}. Give --prevalence alone."
        )
    return of_sites(manifest)[site]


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


def _scaled(numbers: Mapping[str, float], classes: Sequence[str]) -> dict[str, float]:
    return {name: float(numbers[name] / sum(numbers.values())) for name in classes}
