"""Every message between the server and a site: a typed header, and perhaps named tensors.

No field can hold an image, a file name, a patient id or a row for one case.
"""

from collections import Counter
from collections.abc import Mapping
from datetime import date
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f]+$")]
RunId = Annotated[str, Field(pattern=r"^[0-9a-z-]{1,64}$")]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Ordinal = Annotated[int, Field(ge=1)]
SplitName = Literal["train", "validation", "test"]

SOLE_STRUCTURE = "foreground"
"""What a site calls its structure, if its masks hold only one and nobody has named it."""
BINS = 512
"""Of a probability, in a histogram."""
UNLISTED = "unlisted"
"""Why cases are left out whose class is not on a run's public list."""
WORDS = "secure.words"
"""The one tensor of a reply that is a part of a secure sum."""


def moment_shapes(groups: int, features: int, prefix: str = "") -> dict[str, tuple[int, ...]]:
    """Of moments in a reply. A scatter matrix is symmetric, so only one triangle is sent."""
    triangle = features * (features + 1) // 2
    return {f"{prefix}means": (groups, features), f"{prefix}scatter": (triangle,)}


class Header(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Request(Header):
    """From the server. `kind` is Flower's message type.

    `data` holds the fingerprint that each site first gave, so that it notices a change.
    """

    kind: ClassVar[str]
    run: RunId
    settings: dict[str, Any]
    data: dict[Name, Digest]
    origin: RunId | None = None
    """The first of the runs that this one comes from, whose privacy allowance it shares."""


class Opening(Request):
    parent: RunId | None = None
    """The run that this one comes from. A site that was in it keeps the cases that it had there."""
    trained: list[Name] = []
    """The sites whose stage is done, and which need their training cases no more."""


class Consent(Opening):
    """Comes first in a guarded run, so that none spends anything unless all sites can take part."""

    kind = "query.consent"


class Describe(Opening):
    kind = "query.describe"


class Scope(Header):
    """The sites up to the end of a stage, the group of each, and the classes that they teach.

    All are in order of first appearance, so that a later stage never moves an index.
    """

    sites: list[Name]
    groups: list[Name]
    classes: list[Name]


class Summing(Header):
    """Asks for a part of a secure sum. Each try has a new `attempt`, and so new masks."""

    keys: dict[Name, Digest] = Field(min_length=1)
    """The public ones of all its sites."""
    attempt: Digest

    @property
    def hides(self) -> bool:
        return len(self.keys) > 1


class StageRequest(Request):
    stage: Ordinal
    scope: Scope
    stages: Ordinal = 1
    """In the whole run, among which a site divides its budget."""
    summing: Summing | None = None


class Unmask(Request):
    """The server has every part of a secure sum, and asks for the seeds that open it."""

    kind = "query.unmask"
    summing: Summing


class Align(StageRequest):
    """Asks for the sums behind the map into CLIP's space, before a site's first round."""

    kind = "train.align"

    @staticmethod
    def shapes(backbone: "BackboneShape", clip: "ClipShape") -> dict[str, tuple[int, ...]]:
        """Of the reply: the moments of the frozen features and CLIP's embeddings, side by side."""
        return moment_shapes(1, 2 * backbone.width + clip.width)


class Train(StageRequest):
    kind = "train.round"
    round: Ordinal


class Calibrate(StageRequest):
    kind = "evaluate.calibrate"
    chosen: bool = False
    """Whether the candidate is chosen, and it is thresholds that are wanted."""


class Evaluate(StageRequest):
    kind = "evaluate.test"
    flagged_from: Annotated[int, Field(ge=0, lt=BINS)] | None = None
    """The screening threshold, as a bin."""


REQUESTS: dict[str, type[Request]] = {
    request.kind: request
    for request in (Consent, Describe, Align, Train, Calibrate, Evaluate, Unmask)
}


class BackboneShape(Header):
    width: Ordinal
    depth: Ordinal
    top_blocks: Ordinal
    grid: tuple[Ordinal, ...] = Field(min_length=2, max_length=3)
    """Patches along the rows and columns; for volumes, first along the slices."""
    tokens: Ordinal
    """In one sequence, the class token included."""


class ClipShape(Header):
    weights: Digest
    width: Ordinal


class Software(Header):
    """What must be the same at every site for their tensors to mean the same."""

    version: Name
    weights: Digest
    preprocessing: Digest
    shape: BackboneShape
    clip: ClipShape | None = None
    method: Digest | None = None
    """Of a user's own method file."""


class Holdings(Header):
    """What a site's data is. `train`, `validation` and `test` count cases by class.

    In segmentation the classes are structures, and a case has any number of them.
    """

    site: Name
    group: Name | None
    joined: date | None
    """The date that the site gives, or else the first day of the month of its earliest image."""
    joined_at_most: date | None = None
    """Where day and month cannot be told apart: the latest that `joined` can truly be."""
    synthetic: bool
    is_volume: bool
    left_out: dict[Name, Count] = Field(max_length=8)
    """Rows that became no case, by reason."""
    patients: Count
    """Those with an id, and one for each case without."""
    without_patient_id: Count
    min_class_size: Ordinal
    """In patients: the run's, or the site's own if that is higher."""
    teaches: list[Name] | None = None
    """The classes that enough patients have a training case of. The rest are withheld.

    None in a run that began when the floor counted cases.
    """
    training_cases: Count
    """Those that it will learn from."""
    splits: dict[SplitName, Count] = Field(min_length=3)
    given_splits: list[SplitName] = Field([], max_length=3)
    """Those that the site gives itself, if it gives every case one."""
    train: dict[Name, Count]
    validation: dict[Name, Count]
    test: dict[Name, Count]
    subgroups: list[Name]
    """Those of the run's columns that its table fills."""
    modalities: dict[Name, Count] = Field({}, max_length=32)
    """Cases by DICOM's code for what they are. Those whose files do not say are left out."""
    windowed: Count = 0
    """Cases that are shown through the CT window."""
    unscaled: Count = 0
    """Cases whose files say neither what they are nor which values are black and white."""
    stretched: Count = 0
    """Cases that are scaled by their own percentiles, those included."""
    unmet_window: tuple[float, float] | None = None
    """Centre and width, if most of its CT files ask for a window far from the default one."""
    loops: Count = 0
    """Cine loops, for each of which one frame stands."""
    series: Name | None = None
    """The site's own rule for choosing among a study's series."""
    content: Digest
    """Of its images and labels. `data` also covers their split."""
    data: Digest
    grouping: Digest | None = None
    """Of which cases share a patient, and of their subgroups."""

    @property
    def classes(self) -> dict[str, int]:
        """The cases of each class, in all splits."""
        total = Counter(self.train) + Counter(self.validation) + Counter(self.test)
        return dict(sorted(total.items()))

    @property
    def taught(self) -> list[str]:
        if self.teaches is None:
            return taught(self.train, self.min_class_size)
        return sorted(self.teaches)

    @model_validator(mode="after")
    def _teaches_what_it_has(self) -> Self:
        named = self.teaches or []
        if len({*named}) < len(named) or not all(self.train.get(name) for name in named):
            raise ValueError("it would teach a class twice, or without a training case")
        return self


class Description(Holdings):
    """A site's answer to `Describe`."""

    software: Software
    libraries: dict[Name, Name] = Field(max_length=16)
    """Their versions, for the record."""


class Offer(Description):
    """A site's answer to `Consent`. It holds no count, and so costs nothing."""

    dated: bool
    budget_left: float | None
    """The highest epsilon that a run could have before this one. None if there is no limit."""
    budget_after: float | None
    sum_key: Digest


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


def taught(sizes: Mapping[str, int], min_class_size: int) -> list[str]:
    """The classes that are large enough to be learnt from."""
    return sorted(label for label, count in sizes.items() if count >= min_class_size)


class Trained(Header):
    """Comes with the method's tensors. `figures` are means over the round, such as losses."""

    cases: Ordinal
    figures: dict[Name, float] = Field(max_length=64)


class Validated(Header):
    """What a site's answer to `Calibrate` holds in every task."""

    strangeness: list[Count] = Field([], max_length=1024)
    """A histogram of how unfamiliar the cases look, where the method can tell."""


class CalibrationSums(Validated):
    """Validation sums: `cases` for each of the model's classes, the others candidates x classes."""

    cases: list[Count]
    correct: list[list[Count]]
    log_loss: list[list[Annotated[float, Field(ge=0)]]]
    leanings: list[list[Annotated[float, Field(gt=0, le=1)]]] = []
    """The mix of classes that each candidate's probabilities take for granted at this site."""

    @model_validator(mode="after")
    def _rectangular(self) -> Self:
        widths = {*map(len, self.correct), *map(len, self.log_loss), *map(len, self.leanings)}
        if len(self.correct) != len(self.log_loss) or widths != {len(self.cases)}:
            raise ValueError("its sums do not have one column for each class")
        if any(max(hits) > n for n, *hits in zip(self.cases, *self.correct, strict=True)):
            raise ValueError("it counts more right answers than cases")
        return self


class Overlap(Header):
    """One structure: the cases that have it with their summed Dice, and those that lack it."""

    present: Count
    dice: float = Field(ge=0)
    absent: Count
    false_alarms: Count

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.dice > self.present or self.false_alarms > self.absent:
            raise ValueError("it scores more than its cases can give")
        return self


class Boundary(Header):
    """One structure: the cases whose boundary distance is known, and the sum of those distances."""

    cases: Count
    millimetres: float = Field(ge=0)


class Healthy(Header):
    """The cases without any structure, and those of them in which something was drawn."""

    cases: Count
    with_mask: Count


class MaskValidation(Validated):
    candidates: list[dict[Name, list[Overlap]]]
    """For each of the method's: structure -> its overlap under each of the gate's thresholds."""


RESAMPLES = 400
"""How often a site draws its test patients anew. It never tells which it drew."""
CONFIDENCE_BINS = 10

Histogram = dict[Annotated[int, Field(ge=0, lt=BINS)], Count]
"""Bin of probability -> cases. Empty bins are left out, and those of few patients are merged."""
_EACH_DRAW = Field(min_length=RESAMPLES, max_length=RESAMPLES)


class Ranking(Header):
    positive: Histogram
    negative: Histogram


class Positives(Header):
    """A site's positive validation patients, to choose the screening threshold by."""

    histogram: Histogram


class Flagged(Header):
    """Patients on each side of the screening threshold."""

    found: Count
    missed: Count
    false_alarms: Count
    cleared: Count


class Confidence(Header):
    """The cases whose top probability lies in one bin, with the sum of those probabilities."""

    cases: Count
    correct: Count
    probability: float = Field(ge=0)


class ClassDraws(Header):
    """In each draw: the cases of a class, those of them answered so, and all answered so."""

    cases: Annotated[list[Count], _EACH_DRAW]
    correct: Annotated[list[Count], _EACH_DRAW]
    answered: Annotated[list[Count], _EACH_DRAW]


class MaskDraws(Header):
    """In each draw: the cases that have a structure, and their summed Dice."""

    present: Annotated[list[Count], _EACH_DRAW]
    dice: Annotated[list[Annotated[float, Field(ge=0)]], _EACH_DRAW]


class Counts(Header):
    """Of a site's test cases, or of a subgroup of them."""

    cases: Count
    patients: Count
    noise: dict[Name, float] = {}
    """If they were estimated from a `Tally`: its variances. There are then no draws."""


class ClassCounts(Counts):
    confusion: dict[Name, dict[Name, Count]]
    """True class -> answer -> cases."""
    class_patients: dict[Name, Count] | None = None
    """The patients who have a case of each true class. None in a record from before they were
    counted."""
    draws: dict[Name, ClassDraws]
    rankings: dict[Name, Ranking]
    """For each of the model's classes."""
    confidence: list[Confidence] = Field(min_length=CONFIDENCE_BINS, max_length=CONFIDENCE_BINS)
    screening: Ranking | None
    """Of patients, if the run names positive classes."""
    flagged: Flagged | None = None
    """None without a threshold, and in a record whose `screening` has no merged bins."""


class MaskCounts(Counts):
    structures: dict[Name, Overlap]
    draws: dict[Name, MaskDraws]
    boundaries: dict[Name, Boundary] = {}
    healthy: Healthy | None = None


class Tested(Header):
    """What a site's answer to `Evaluate` holds in every task. What does not apply is empty."""

    routed: dict[Name, Count] = {}
    """Cases by the site with the highest weight."""
    routed_groups: dict[Name, Count] = {}
    unfamiliar: Count | None = None
    clip_cosine: float | None = None
    """The sum over cases."""


class Evaluation(Tested, ClassCounts):
    subgroups: dict[Name, dict[Name, ClassCounts]] = {}
    """Column -> value -> counts, without the values that few cases have."""
    validation_positives: Histogram = {}
    """Only in a record from before `Positives` were asked for by themselves."""


class MaskEvaluation(Tested, MaskCounts):
    subgroups: dict[Name, dict[Name, MaskCounts]] = {}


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


MAX_HEADER_BYTES = 8 * 2**20
MAX_MESSAGE_BYTES = 2**30
"""Header and tensors together."""


def checked_size(header: str, tensor_bytes: int) -> int:
    """A message's size in bytes. Raises ValueError for one that is too large to be opened."""
    header_bytes = len(header.encode())
    if header_bytes > MAX_HEADER_BYTES:
        raise ValueError(f"its header has {header_bytes} bytes, over {MAX_HEADER_BYTES}")
    if (size := header_bytes + tensor_bytes) > MAX_MESSAGE_BYTES:
        raise ValueError(f"it has {size} bytes, over {MAX_MESSAGE_BYTES}")
    return size
