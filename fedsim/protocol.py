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


class Describe(Request):
    kind = "query.describe"


class StageRequest(Request):
    stage: Ordinal


class Train(StageRequest):
    kind = "train.round"
    round: Ordinal


class ModelRequest(StageRequest):
    """Comes with a model, which knows these sites and classes, in this order."""

    sites: list[Name]
    classes: list[Name]


class Calibrate(ModelRequest):
    kind = "evaluate.calibrate"


class Evaluate(ModelRequest):
    kind = "evaluate.test"


class BackboneShape(Header):
    width: Ordinal
    depth: Ordinal
    top_blocks: Ordinal


class Software(Header):
    """What must be the same at every site for their tensors to mean the same."""

    version: Name
    weights: Digest
    preprocessing: Digest
    shape: BackboneShape


class Description(Header):
    """A site's answer to `Describe`. `train`, `validation` and `test` count cases by class."""

    site: Name
    joined: date | None
    synthetic: bool
    is_volume: bool
    left_out: dict[Name, Count] = Field(max_length=8)
    """Rows that became no case, by reason."""
    patients: Count
    without_patient_id: Count
    train: dict[Name, Count]
    validation: dict[Name, Count]
    test: dict[Name, Count]
    data: Digest
    software: Software

    @property
    def classes(self) -> dict[str, int]:
        """The cases of each class, in all splits."""
        total = Counter(self.train) + Counter(self.validation) + Counter(self.test)
        return dict(sorted(total.items()))


def taught(train: Mapping[str, int], min_class_size: int) -> list[str]:
    """The classes with enough training cases to be learnt from. The rest are withheld."""
    return sorted(label for label, count in train.items() if count >= min_class_size)


class Trained(Header):
    """Comes with the method's tensors. `figures` are means over the round, such as losses."""

    cases: Ordinal
    figures: dict[Name, float] = Field(max_length=64)


class CalibrationSums(Header):
    """Validation sums: `cases` for each of the model's classes, the others candidates x classes."""

    cases: list[Count]
    correct: list[list[Count]]
    log_loss: list[list[Annotated[float, Field(ge=0)]]]

    @model_validator(mode="after")
    def _rectangular(self) -> Self:
        widths = {*map(len, self.correct), *map(len, self.log_loss)}
        if len(self.correct) != len(self.log_loss) or widths != {len(self.cases)}:
            raise ValueError("its sums do not have one column for each class")
        if any(hits > n for row in self.correct for hits, n in zip(row, self.cases, strict=True)):
            raise ValueError("it counts more right answers than cases")
        return self


class Evaluation(Header):
    """Test counts: true class -> answer -> cases, and the cases routed to each site."""

    confusion: dict[Name, dict[Name, Count]]
    routed: dict[Name, Count]


class Failure(Header):
    """Sent in place of any reply. The details stay in the site's own log."""

    site: Name
    code: Literal["bad_input", "data_changed", "state_lost", "diverged", "internal"]
    count: Count = 1
