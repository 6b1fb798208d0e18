"""The tallies of segmentation: Dice where a structure is, and false outlines where it is not."""

import math
from collections.abc import Mapping
from itertools import product

import numpy as np

from fedsim.privacy.curator import Floats
from fedsim.protocol import Holdings, MaskCounts, Overlap
from fedsim.tasks.base import Answers, Validation
from fedsim.tasks.segmentation import gate, overlaps
from fedsim.tasks.tallies import Form, Forms, Tables, Tallied, Tallies

_GATES = (0.0, 0.7, 0.9, 0.98, 0.998)
"""One serves all structures, since each further choice would need a budget of its own."""


class MaskTallies(Tallies):
    def options(self, candidates: int) -> list[Validation]:
        return [
            Validation(index, {}, dict.fromkeys(self.classes, threshold))
            for index, threshold in product(range(candidates), _GATES)
        ]

    def merits(self, answers: Answers, site: Holdings, candidates: int) -> Floats:
        """Dice, or -1 for a false outline, as a mean over the structures that the site teaches."""
        places = [self.classes.index(name) for name in site.taught]
        merits = np.zeros((len(answers.patients), candidates, len(_GATES)))
        for own, case in zip(merits, answers.masks(site.taught), strict=True):
            for row, probabilities in zip(own, case.probabilities, strict=True):
                found = overlaps.of_each([(case.truth, case.drawn(probabilities))], len(places))[0]
                presence = gate.peak(probabilities[None, 1:])[0, places].numpy()
                row[:] = ((presence >= np.c_[[*_GATES]]) * (found[:, 1] - found[:, 3])).mean(1)
        return merits.reshape(len(merits), candidates * len(_GATES))

    def threshold_tables(self, answers: Answers) -> Tables:
        for _ in answers.batches(self.classes):  # The site notes how strange each case looks.
            pass
        return {}

    def for_sites(self) -> Forms:
        return {"outcomes": Form((len(self.listed), 4), math.sqrt(len(self.listed)))}

    def test_tables(self, answers: Answers) -> Tables:
        """For each structure: Dice and its lack if it is there, else an alarm or none."""
        pairs = ((c.truth, c.drawn(c.probabilities[0])) for c in answers.masks(self.listed))
        found = np.zeros((len(answers.patients), len(self.listed), 4))
        for own, pair in zip(found, pairs, strict=True):
            own[:] = overlaps.of_each([pair], len(self.listed))[0]
        present, dice, absent, alarm = np.moveaxis(found, 2, 0)
        return {"outcomes": np.stack([dice, present - dice, alarm, absent - alarm], axis=2)}

    def counts(self, tables: Mapping[str, Tallied], site: Holdings) -> MaskCounts:
        table = tables["outcomes"]
        # A structure that the site does not outline is unknown there, and not absent.
        shown = table._replace(counts=table.counts[:, :2]).kept(self.listed, site.taught)
        lacked = [n for n in site.taught if site.train[n] < site.splits["train"]]
        lacking = table._replace(counts=table.counts[:, 2:]).kept(self.listed, lacked)
        structures = {}
        for name in sorted({*shown, *site.taught}):
            (dice, lack), (alarms, quiet) = (
                map(int, rows.get(name, (0, 0))) for rows in (shown, lacking)
            )
            structures[name] = Overlap(
                present=dice + lack, dice=dice, absent=alarms + quiet, false_alarms=alarms
            )
        patients = max(each.present + each.absent for each in structures.values())
        return MaskCounts(
            cases=patients,
            patients=patients,
            noise={"outcomes": table.variance},
            structures=structures,
            draws={},
        )
