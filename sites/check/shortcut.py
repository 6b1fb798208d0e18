"""Whether the site alone predicts the label, which a model would learn in place of the disease."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim.admission import MOST_CLASSES
from fedsim.errors import first_few
from sites.cases.manifest import Manifest
from sites.catalogue.case import Case
from sites.catalogue.values.findings import states_in

THRESHOLD = 0.75
"""The AUROC from which it is a warning: halfway from chance to certainty."""
_SHUFFLES, _LEVEL = 2000, 0.01


class Shortcut(NamedTuple):
    """For one class against the rest, among the training patients."""

    label: str
    auroc: float
    """Of a rule that scores each patient by the share of their site's patients with the class."""
    is_strong: bool
    """Whether it reaches the threshold, and under 1% of shuffles of the patients do as well."""
    shares: dict[str, float]
    """By site, where it is known of anyone."""


def shortcuts(manifests: Mapping[str, Manifest]) -> list[Shortcut]:
    """The highest first. A mask's structures are no labels, and a lone site gives nothing away."""
    known, having = defaultdict[str, Counter[str]](Counter), Counter[tuple[str, str]]()
    trained = {site: own.select("train") for site, own in manifests.items() if not own.masks}
    for site, cases in trained.items():
        pairs = {(c.patient, label) for c in cases for label in manifests[site].classes_of(c)}
        having.update((site, label) for _, label in pairs)
    labels, found = sorted({label for _, label in having})[:MOST_CLASSES], []
    for site, cases in trained.items():
        for label, patients in _known(cases, labels, findings=manifests[site].has_findings).items():
            known[label][site] = patients
    for label in labels:
        sites = [*+known[label]]
        sizes = np.array([known[label][site] for site in sites])
        counts = np.array([having[site, label] for site in sites])
        if not sites[1:] or counts.sum() == sizes.sum():
            continue
        auroc = float(_auroc(counts, sizes))
        shares = dict(zip(sites, (counts / sizes).tolist(), strict=True))
        strong = auroc >= THRESHOLD and _by_chance(auroc, counts, sizes) < _LEVEL
        found.append(Shortcut(label, auroc, strong, shares))
    return sorted(found, key=lambda each: -round(each.auroc, 9))


def warning(found: list[Shortcut]) -> str | None:
    if not (strong := [each for each in found if each.is_strong]):
        return None
    label, _, _, shares = strong[0]
    most, least = max(shares, key=shares.__getitem__), min(shares, key=shares.__getitem__)
    scores = first_few(f"{each.label} {each.auroc:.2f}" for each in strong)
    return (
        f"The site alone predicts the label, with an AUROC of {THRESHOLD} or more: {scores}. Of "
        f"the training patients, {shares[most]:.0%} have '{label}' at {most}, and "
        f"{shares[least]:.0%} at {least}. A model can then score well by recognising the scanner. "
        "Judge it by each site's own scores, and add the missing classes where you can."
    )


def _known(cases: list[Case], labels: list[str], *, findings: bool) -> Mapping[str, int]:
    """Of how many patients each is known. A finding that is not recorded is not absent."""
    if not findings:
        return dict.fromkeys(labels, len({case.patient for case in cases}))
    return Counter(name for _, name in {(c.patient, n) for c in cases for n in states_in(c.label)})


def _auroc(counts: NDArray[np.int64], sizes: NDArray[np.int64]) -> NDArray[np.float64]:
    """From [..., sites] patients with the class, of `sizes`. A tie counts half."""
    order = np.argsort(counts / sizes, axis=-1)
    positive = np.take_along_axis(counts, order, -1)
    negative = np.take_along_axis(sizes - counts, order, -1)
    # Sites with equal shares may stand in either order: the sum is the same.
    beaten = negative.cumsum(-1) - negative / 2
    return np.asarray((positive * beaten).sum(-1) / (positive.sum(-1) * negative.sum(-1)))


def _by_chance(auroc: float, counts: NDArray[np.int64], sizes: NDArray[np.int64]) -> float:
    """The shares come from the patients that they score, which flatters small sites."""
    shuffled = np.random.default_rng(0).multivariate_hypergeometric(sizes, counts.sum(), _SHUFFLES)
    return float((_auroc(shuffled, sizes) >= auroc - 1e-9).mean())
