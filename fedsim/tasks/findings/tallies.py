"""The tallies of several findings: for each, coarse histograms of those with and without it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.privacy.curator import Floats
from fedsim.protocol import Finding, FindingCounts, Holdings
from fedsim.tasks.base import Answers, Validation
from fedsim.tasks.findings.counting import REPORTED_FROM
from fedsim.tasks.findings.scores import STEPS
from fedsim.tasks.tallies import Form, Forms, Tables, Tallied, Tallies

_HEAVIEST_SIDE = 4.0
_SURELY = 2.0
"""Deviations of its noise, for a side to be large enough to rank."""


def answered(answers: Answers, names: list[str]) -> tuple[NDArray[Any], Floats]:
    """The truth [n, names] and the probabilities [n, names]. One that the model lacks gets 0."""
    places = [answers.classes.index(n) if n in answers.classes else -1 for n in names]
    truths, given = [np.empty((0, len(names)), np.int64)], [np.empty((0, len(names)))]
    for probabilities, truth in answers.batches(names):
        truths.append(truth.cpu().numpy())
        given.append(np.pad(probabilities[0].cpu().numpy(), [(0, 0), (0, 1)])[:, places])
    return np.concatenate(truths), np.concatenate(given)


class FindingTallies(Tallies):
    def options(self, candidates: int) -> list[Validation]:
        return [Validation(index, {}) for index in range(candidates)]

    def merits(self, answers: Answers, site: Holdings, candidates: int) -> Floats:
        """Brier's score with both sides balanced, as a mean over the findings that it teaches."""
        shares = np.array([site.train[name] for name in site.taught]) / max(site.training_cases, 1)
        weights = 0.5 / np.stack([1 - shares, shares]).clip(min=0.5 / _HEAVIEST_SIDE)
        places, merits = [*map(self.classes.index, site.taught)], [np.empty((0, candidates))]
        for probabilities, targets in answers.batches(site.taught):
            truth = targets.cpu().numpy()
            squares = (probabilities.cpu().numpy()[..., places] - truth) ** 2
            own = (truth == 0) * weights[0] + (truth == 1) * weights[1]
            merits.append(-(squares * own).mean(2).T)
        return np.concatenate(merits)

    def threshold_tables(self, answers: Answers) -> Tables:
        answered(answers, self.classes)  # The site notes how strange each case looks.
        return {}

    def for_sites(self) -> Forms:
        return {"outcomes": Form((len(self.listed), 2, len(STEPS)), math.sqrt(len(self.listed)))}

    def test_tables(self, answers: Answers) -> Tables:
        truth, probabilities = answered(answers, self.listed)
        bins = np.eye(len(STEPS))[np.searchsorted(STEPS[1:], probabilities, side="right")]
        return {"outcomes": (truth[..., None] == [0, 1])[..., None] * bins[:, :, None]}

    def counts(self, tables: Mapping[str, Tallied], site: Holdings) -> FindingCounts:
        table = tables["outcomes"]
        known = table.kept(self.listed, site.taught)
        findings = {
            n: _estimated(table.counts[self.listed.index(n)], table.variance) for n in known
        }
        patients = max((sum(each.patients) for each in findings.values()), default=0)
        return FindingCounts(
            cases=patients, patients=patients, noise={"outcomes": table.variance}, findings=findings
        )


def _estimated(histograms: Floats, variance: float) -> Finding:
    """From [without, with] x steps. A bin below 0 stays so: raising it would invent patients."""
    sides = np.add.reduceat(histograms, [0, STEPS.index(REPORTED_FROM)], axis=1)
    (cleared, alarms), (missed, found) = sides.clip(min=0).round().astype(int).tolist()
    (lacks, has), auroc = histograms, None
    if histograms.sum(1).min() >= max(_SURELY * math.sqrt(len(STEPS) * variance), 1):
        ordered = has @ (lacks.cumsum() - lacks / 2)
        auroc = float(np.clip(ordered / has.sum() / lacks.sum(), 0, 1))
    return Finding(
        found=found,
        missed=missed,
        false_alarms=alarms,
        cleared=cleared,
        patients=(cleared + alarms, found + missed),
        auroc=auroc,
        average_precision=None,
    )
