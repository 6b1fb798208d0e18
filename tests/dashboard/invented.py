"""Runs on record without any training, whose every answer is known to the test."""

from dataclasses import dataclass, field

import numpy as np

from fedsim import protocol
from fedsim.methods.resolving import resolve_settings
from fedsim.tasks.classification.counting import by_patient, class_counts, patient_ranking
from server.planning.plan import Plan, rows_of
from server.reporting.reports import build_report
from server.store import tables
from server.store.journal import Journal
from server.store.workspace import new_run

CLASSES = ["benign", "cancer", "normal"]
_SOFTWARE = {
    "version": "0",
    **dict.fromkeys(("weights", "preprocessing"), "0" * 64),
    "shape": {"width": 8, "depth": 2, "top_blocks": 1, "grid": (2, 2), "tokens": 5},
}


@dataclass
class Hospital:
    name: str
    labels: np.ndarray
    """Of its test cases."""
    answers: list[np.ndarray] = field(default_factory=list)
    """After each stage."""
    has_ids: bool = True
    cases_each: int = 1

    def missed(self, stage, label):
        return int((self.answers[stage][self.labels == label] != label).sum())

    def accuracy(self, stage):
        return float((self.answers[stage] == self.labels).mean())

    def balanced_accuracy(self, stage):
        right = self.answers[stage] == self.labels
        return float(np.mean([right[self.labels == c].mean() for c in self.counted]))

    @property
    def counted(self):
        """The classes of which it has 5 patients, if there are two such."""
        patients = np.arange(len(self.labels)) // self.cases_each
        enough = [c for c in CLASSES if len(set(patients[self.labels == c])) >= 5]
        return enough if enough[1:] else []

    @property
    def units(self):
        return -(-len(self.labels) // self.cases_each)


def answering(name, cases, *missed, **more):
    """`cases` of each class, and for each stage how many of each are answered as the next class."""
    labels = np.repeat(CLASSES, cases)
    wrong = np.repeat(np.roll(CLASSES, -1), cases)
    place = np.concatenate([np.arange(n) for n in cases])
    answers = [np.where(place < np.repeat(each, cases), wrong, labels) for each in missed]
    return Hospital(name, labels, answers, **more)


def random_hospitals(rng):
    """Large and tiny, with and without ids. A stage often changes nothing."""
    count, hospitals = rng.integers(1, 5), []
    for number in range(count):
        cases = rng.integers(0, rng.choice([4, 12, 50]), 3) + np.array([1, 0, 0])
        missed = [rng.integers(0, cases + 1)]
        for _ in range(count - 1):
            missed.append((missed[-1] + rng.integers(-3, 4, 3) * rng.integers(2)).clip(0, cases))
        has_ids = rng.random() < 0.7
        each = int(rng.integers(1, 4)) if has_ids else 1
        hospitals.append(answering(f"h{number}", cases, *missed, has_ids=has_ids, cases_each=each))
    return hospitals


def record(workspace, hospitals, settings=None, done=None, run_id="run", **columns):
    """Returns the report. A run with fewer stages `done` than planned was interrupted."""
    settings = resolve_settings(settings or {})
    run = new_run(run_id, {})
    run.settings = settings.model_dump(mode="json")
    run.federation = {"name": "invented", "sites": [each.name for each in hospitals]}
    joint = settings.schedule == "joint"
    turns = [
        tables.Turn(run_id=run_id, stage=1 if joint else place, site=each.name, joint=joint)
        for place, each in enumerate(hospitals, start=1)
    ]
    journal, fold = Journal(workspace, run_id), settings.split.fold
    with workspace.claim(run_id):
        journal.commit(
            [run, *rows_of(turns, {each.name: _description(each, fold) for each in hospitals})]
        )
    plan = Plan.of(journal.load())
    journal.commit(
        row
        for stage in plan.stages[:done]
        for row in _stage(run_id, stage, plan, hospitals, settings)
    )
    status = "finished" if plan.stages[:done] == plan.stages else "interrupted"
    workspace.update(run_id, **{"status": status} | columns)
    return build_report(workspace, run_id)


def _description(hospital, fold):
    test = {label: n for label in CLASSES if (n := int((hospital.labels == label).sum()))}
    cases = len(hospital.labels) + 30
    return protocol.Description(
        site=hospital.name,
        group=None,
        joined="2020-02-03",
        synthetic=False,
        is_volume=False,
        left_out={},
        patients=hospital.units + 30,
        without_patient_id=0 if hospital.has_ids else cases,
        min_class_size=3,
        training_cases=15,
        splits={"train": 15, "validation": 15, "test": len(hospital.labels)},
        train=dict.fromkeys(CLASSES, 5),
        validation=dict.fromkeys(CLASSES, 5),
        test=test,
        subgroups=[],
        content="1" * 64,
        data=f"{fold:064}",
        software=_SOFTWARE,
        libraries={},
    )


def _probabilities(answers):
    return np.where(answers[:, None] == np.array(CLASSES), 0.8, 0.1)


def _stage(run_id, stage, plan, hospitals, settings):
    """Screening flags just those whose answer is cancer. Every image is taken for the first's."""
    yield tables.Stage(
        run_id=run_id,
        number=stage,
        training={"tensor_bytes": {}, "similarity": None},
        calibration={"chosen": {}, "scores": {}, "reply_bytes": {}},
    )
    ill = np.array(["cancer"] * 5)
    held_back = patient_ranking(ill, _probabilities(ill), CLASSES, np.arange(5), ["cancer"])
    for each in (each for each in hospitals if each.name in plan.testers(stage)):
        patients = np.arange(len(each.labels)) // each.cases_each
        chances = _probabilities(each.answers[stage - 1])
        counts = class_counts(each.labels, chances, CLASSES, patients, 0, settings.positive)
        told = by_patient(each.labels, chances, CLASSES, patients)
        yield tables.Metric(
            run_id=run_id,
            stage=stage,
            site=each.name,
            counts=counts.model_copy(update={"by_patient": told}).model_dump()
            | {"routed": {hospitals[0].name: len(each.labels)}}
            | {"validation_positives": held_back.positive},
            reply_bytes=100,
        )
