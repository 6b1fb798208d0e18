"""What a model says of one scan, and how the frames of a cine loop make one answer."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedsim.tasks.findings.counting import REPORTED_FROM
from sites.imaging import Scan
from sites.inference.prevalence import Prevalence, in_words

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False, kw_only=True)
class Answer:
    """What the task or the method does not give is None."""

    features: Floats
    """[frames, 2d] from the frozen backbone, if the model has a map into CLIP's space."""
    style: Floats | None
    """[2d] what the router reads, as the mean of the frames. None unless `knows_styles`."""
    site_weights: dict[str, float] | None
    unfamiliar: bool | None
    frames: int | None
    """Of a cine loop: how many were judged."""
    shown: Scan
    """The scan; of a loop that is judged frame by frame, the one that tells most."""
    frame: int | None = None
    """Which that is, from 0."""
    label: str | None = None
    findings: list[str] | None = None
    """In place of a label: those that the model reports."""
    probabilities: dict[str, float] | None = None
    prevalence: Prevalence | None = None
    """By which they are weighted."""
    frame_labels: dict[str, int] | None = None
    """In how many frames each class is the likeliest, or each finding is reported."""
    worst: dict[str, float] | None = None
    """The probabilities of the frame in which the run's `positive` classes have most."""
    positive: bool | None = None
    """Whether these reach the threshold that the run chose."""
    mask: NDArray[np.uint8] | None = None
    """0, or 1 + the place of a structure among the model's classes. It has the scan's own shape,
    with the frames first if there is a `frame`."""
    structures: dict[str, int] | None = None
    """The pixels or voxels of each."""
    attention: Floats | None = None
    """Over `shown`, from 0 to 1, where 1 is the most."""

    def weighted(self, prevalence: Prevalence | None) -> Self:
        """With probabilities for that mix of classes. The label and the screening stay."""
        if not (prevalence and self.probabilities):
            return self
        weighted = prevalence.weigh(self.probabilities, self.site_weights)
        return replace(self, probabilities=weighted, prevalence=prevalence)

    def among(self, names: Sequence[str], each: Floats, *, loop: bool) -> Self:
        """With the label that the probabilities [frames, names] give on average."""
        mean, votes = each.mean(0), Counter(each.argmax(1).tolist() if loop else ())
        return replace(
            self,
            label=names[int(mean.argmax())],
            probabilities=named(names, mean),
            frame_labels={name: votes[i] for i, name in enumerate(names)} if loop else None,
        )

    def reporting(self, names: Sequence[str], each: Floats, *, loop: bool) -> Self:
        """With the findings that the probabilities [frames, names] give on average."""
        mean, frames = named(names, each.mean(0)), (each >= REPORTED_FROM).sum(0).tolist()
        return replace(
            self,
            findings=[name for name in names if mean[name] >= REPORTED_FROM],
            probabilities=mean,
            frame_labels=dict(zip(names, frames, strict=True)) if loop else None,
        )


def named(names: Sequence[str], values: Floats) -> dict[str, float]:
    return dict(zip(names, values.tolist(), strict=True))


def prevalence_note(answer: Answer) -> list[str]:
    if not answer.prevalence:
        return []
    shares, site, _ = answer.prevalence
    return [
        f"The probabilities are weighted by {in_words(shares, site)}. The label is not, so that "
        "rare classes are still found, and it need not have the highest."
    ]


def loop_note(scan: Scan, answer: Answer, taught_frame: str) -> list[str]:
    """How a cine loop was judged, in a sentence."""
    if answer.frames is None:
        return []
    if answer.frame is None:
        what = "their mean" if taught_frame == "mean" else f"the {taught_frame}"
        return [f"Of its {scan.frames} frames only {what} was judged, as the model learnt it."]
    blank = scan.frames - answer.frames
    which = f"All {scan.frames} frames{f' but {blank} blank' if blank else ''}"
    if answer.frame_labels is None:
        return [f"{which} were outlined, and the sizes are sums over them."]
    counts = ", ".join(f"{n} {name}" for name, n in Counter(answer.frame_labels).most_common() if n)
    flag = "" if answer.positive is None else ", and screening goes by the most suspicious frame"
    return [
        f"{which} were judged: {counts or 'no finding'}. The probabilities are their mean{flag}."
    ]
