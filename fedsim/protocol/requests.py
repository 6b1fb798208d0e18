"""What the server asks."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from fedsim.protocol.base import BINS, Count, Digest, Header, Name, Ordinal, RunId, moment_shapes
from fedsim.protocol.descriptions import BackboneShape, ClipShape

Action = Literal["join", "withdraw", "update", "erase", "score"]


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
    trained: dict[Name, Count] = {}
    """The last batch that each site has finished teaching. It needs those cases no more."""
    action: Action | None = None
    """What makes this run of its parent."""
    renew: list[Name] = []
    """The sites that are to look for what is new, changed or gone since the parent."""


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
    batches: dict[Name, Ordinal] = {}
    """The batch of each site's latest turn, where that is not 1."""


class Unmask(Request):
    """The server has every part of a secure sum, and asks for the seeds that open it."""

    kind = "query.unmask"
    summing: Summing


class Align(StageRequest):
    """Asks for the sums behind the map into CLIP's space, before a site's first round."""

    kind = "train.align"

    @staticmethod
    def shapes(backbone: BackboneShape, clip: ClipShape) -> dict[str, tuple[int, ...]]:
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


class Review(StageRequest):
    """Asks how two models do on the validation cases. Their tensors begin `before.`, `after.`."""

    kind = "evaluate.review"
    before: Scope
    batches_before: dict[Name, Ordinal]


REQUESTS: dict[str, type[Request]] = {
    request.kind: request
    for request in (Consent, Describe, Align, Train, Calibrate, Evaluate, Review, Unmask)
}
