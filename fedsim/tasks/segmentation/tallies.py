"""The tallies of segmentation: Dice, false outlines, and lesions found and missed.

Volumes have no tally, as no public fact bounds what one patient would add to their sum.
"""

import math
from collections.abc import Mapping
from itertools import product

import numpy as np

from fedsim.privacy.curator import Floats
from fedsim.protocol import Holdings, Lesions, MaskCounts, Overlap
from fedsim.tasks.base import Answers, Validation
from fedsim.tasks.segmentation import gate, overlaps
from fedsim.tasks.segmentation.lesions.matching import matched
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
        listed = len(self.listed)
        return {
            "outcomes": Form((listed, 4), math.sqrt(listed), weight=2),
            "lesions": Form((listed, 3), math.sqrt(2 * listed)),
        }

    def test_tables(self, answers: Answers) -> Tables:
        """For each structure: Dice and its lack if it is there, else an alarm or none.

        And the shares of its lesions found and missed, and whether any is false. So no number is
        over 1, however many lesions a case has.
        """
        pairs = ((c.truth, c.drawn(c.probabilities[0])) for c in answers.masks(self.listed))
        found = np.zeros((len(answers.patients), len(self.listed), 4))
        lesions = np.zeros((*found.shape[:2], 3))
        for own, pieces, pair in zip(found, lesions, pairs, strict=True):
            own[:] = overlaps.of_each([pair], len(self.listed))[0]
            for value, row in enumerate(pieces, start=1):
                hit, missed, false = matched(*((mask == value).numpy() for mask in pair))
                row[:] = *np.divide([hit, missed], max(hit + missed, 1)), false > 0
        present, dice, absent, alarm = np.moveaxis(found, 2, 0)
        outcomes = np.stack([dice, present - dice, alarm, absent - alarm], axis=2)
        return {"outcomes": outcomes, "lesions": lesions}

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
            noise={name: each.variance for name, each in tables.items()},
            structures=structures,
            draws={},
            lesions=self._lesions(tables["lesions"], structures, patients),
        )

    def _lesions(
        self, table: Tallied, structures: overlaps.Overlaps, patients: int
    ) -> dict[str, Lesions] | None:
        """None if the site repeated an answer from before this table, which it then left empty."""
        if not table.variance:
            return None
        rows, lesions = table.kept(self.listed, [*structures]), {}
        for name, overlap in structures.items():
            found, missed, false = map(int, rows.get(name, (0, 0, 0)))
            if not overlap.present:
                found = missed = 0
            lesions[name] = Lesions(found=found, missed=missed, with_false=min(false, patients))
        return lesions
