"""What a task must say: its targets, its loss, what is counted and checked, and how it is shown."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fedsim import protocol
from fedsim.protocol import Description, Scope
from fedsim.settings.sections import Idle, Settings, TaskName, idle_if
from fedsim.tasks.scores import TaskScores

if TYPE_CHECKING:
    from torch import Tensor

    from fedsim.tasks.readout import Readout
    from fedsim.tasks.tallies import Tallies
    from fedsim.tensors import Tensors

_OF_LABELS = ("region.*", "by_case")
_SUREST = 1e-7
"""So that no one image can rule a class in or out, whatever the others show."""


class Outlined(NamedTuple):
    """A case with its answer. Masks have its own resolution, and number the chosen structures."""

    truth: "Tensor"
    probabilities: "Tensor"
    """[candidates, 1 + the model's classes, *size]"""
    drawn: Callable[["Tensor"], "Tensor"]
    """The mask for one candidate's probabilities."""
    spacing: Sequence[float] | None
    """Millimetres along each axis of a mask, where they are known."""


class Answers(Protocol):
    """A model's answers on some of a site's cases, computed as they are asked for."""

    classes: list[str]
    """The model's."""
    labels: NDArray[np.str_]
    patients: NDArray[np.int64]
    flagged_from: int | None
    """The screening threshold, as a bin."""
    floor: int
    """The fewest patients that a bin of a histogram may describe."""

    def held(self) -> tuple[set[str], set[str]]:
        """The classes of these cases, and those of all the site's."""

    def probabilities(self) -> NDArray[np.float64]:
        """[n, the model's classes], from its one candidate."""

    def batches(self, classes: list[str]) -> Iterator[tuple["Tensor", "Tensor"]]:
        """Probabilities [candidates, n, ...], and targets as `Cases` has them for `classes`."""

    def masks(self, structures: list[str]) -> Iterator[Outlined]:
        """Each case, as far as `structures` go."""


class Judgement(NamedTuple):
    """Of a site's test cases."""

    counts: Callable[[NDArray[np.bool_]], protocol.Counts]
    """What may leave about some of them."""
    header: list[str]
    rows: list[list[list[Any]]]
    """For each case its rows under `header`. They stay at the site."""


class Validation(NamedTuple):
    candidate: int
    scores: dict[str, float | None]
    gate: Mapping[str, float] = {}
    """For each structure, how sure of its presence the model must be to draw it."""


class Metric(NamedTuple):
    title: str
    short: str
    meaning: str = ""
    lower_is_better: bool = False
    is_name: bool = False
    baseline: str = ""
    """The key of what always giving one answer scores."""
    is_share: bool = True
    """Otherwise it is shown as it is, and not in per cent, where there is room."""

    @property
    def in_sentence(self) -> str:
        return self.title if self.is_name else self.title.lower()


class Column(NamedTuple):
    title: str
    key: str
    form: Literal["count", "score", "interval", "amount"]


class Rows(NamedTuple):
    """A report's row for each thing that the model tells apart."""

    key: str
    """Where a report has them."""
    heading: str
    noun: str
    scores: tuple[str, ...]
    """The chief ones. Changes are tested in the first."""
    columns: tuple[Column, ...]
    """The first counts the cases that have the thing."""
    note: str = ""


class Words(NamedTuple):
    """Parts of sentences. `{names}` stands for the model's classes."""

    thing: str
    things: str
    """What a clinician calls the classes."""
    does: str
    """The model's work, on `{input}`."""
    scope: str
    so_far: str
    """The progress of a run, from its scores."""
    spared: str
    """That no class has got worse."""
    unlearnt: str
    """What the model does with a class that it lacks."""
    renaming: str
    legend: str
    """Explains the scores of an evaluation."""


class Task(ABC):
    """Each check raises ValueError with the reason. Scores go by their keys in a report."""

    name: ClassVar[TaskName]
    target: ClassVar[Literal["label", "findings", "mask"]]
    """What a site reads for each case."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Its own, by dotted name."""
    idle: ClassVar[Idle] = {}
    has_grades: ClassVar[bool] = False
    """Whether its classes have an order, which the setting `grades` gives."""
    idle_in_loss: ClassVar[Idle] = {}
    """Those that its readout does not read. A user's own method may."""

    validated: ClassVar[type[protocol.Validated]]
    tested: ClassVar[type[protocol.Tested]]
    scorer: ClassVar[type[TaskScores]]
    tallies: ClassVar[type["Tallies"]]
    """What takes the place of `validated` and `tested` where counts may not be exact."""

    metrics: ClassVar[Mapping[str, Metric]]
    shown: ClassVar[tuple[str, ...]]
    """Beside each site: the headline first, and where there is little room only two."""
    judged: ClassVar[tuple[str, ...]]
    """Those whose changes are tested against chance."""
    ranked_by: ClassVar[str]
    """The one that sums up cases which are taken together, whatever their sites."""
    of_a_patient: ClassVar[str] = ""
    """The one that a single patient's cases have, if that is not the main one."""
    final: ClassVar[tuple[str, ...]]
    """Those that a run's summary takes from the last stage, as `final_*`; the main one first."""
    repeated: ClassVar[tuple[str, ...]]
    """Those that it takes under their own names."""
    site_means: ClassVar[tuple[str, ...]] = ()
    """Those that are found within each site, and then averaged over sites."""
    compared: ClassVar[tuple[str, ...]]
    """The summary's keys that a comparison has besides the average and `final_*`."""
    validation: ClassVar[tuple[str, ...]]
    """Of `choose`. Settings are chosen by the first."""
    baselines: ClassVar[Mapping[str, str]] = {}
    """Ways to answer without a model: the prefix of their `pooled` scores, and a title."""
    has_prevalence: ClassVar[bool] = False
    """Whether its probabilities can be weighted by how common each class is."""
    rows: ClassVar[Rows]
    words: ClassVar[Words]

    @property
    def idle_settings(self) -> Idle:
        return (
            self.idle
            | idle_if(not self.has_grades, "only the task ordinal has them", "grades")
            | idle_if(self.target == "mask", "each image is outlined whole and alone", *_OF_LABELS)
        )

    @property
    def main(self) -> str:
        """The pooled score in which a summary gives its average, forgetting and transfer."""
        return self.final[0]

    @property
    def headline(self) -> str:
        return self.shown[0]

    @property
    def within_sites(self) -> tuple[str, ...]:
        """The scores that each site has by itself, the chief ones first."""
        return self.site_means or (self.headline,)

    @property
    def pooled(self) -> tuple[str, ...]:
        """The chief scores of cases that are taken together, such as a subgroup."""
        return self.judged

    def summary_key(self, score: str) -> str:
        """Under which a run's summary has this score of its last stage."""
        return f"final_{score}" if score in self.final else score

    def so_far(self, scores: Mapping[str, float | None]) -> str:
        """The progress of a run that has test cases."""
        return self.words.so_far.format_map(scores)

    @property
    def has_masks(self) -> bool:
        return self.target == "mask"

    @property
    def has_findings(self) -> bool:
        return self.target == "findings"

    @property
    def has_one_class(self) -> bool:
        """Otherwise a case has any number of the model's classes."""
        return self.target == "label"

    @property
    def column(self) -> str:
        """That of a site's table which holds its targets."""
        return "mask" if self.target == "mask" else "label"

    @property
    def learnt_as(self) -> str:
        """The task whose methods serve this one."""
        return self.name

    @abstractmethod
    def readout(self) -> "type[Readout]":
        """What turns the top's output into answers, with the loss. It loads torch."""

    @abstractmethod
    def validate(self, answers: Answers, taught: list[str], candidates: int) -> protocol.Validated:
        """Site: sums over validation cases of the classes that it teaches."""

    @abstractmethod
    def judge(self, answers: Answers, settings: Settings, seed: int) -> Judgement:
        """Site: score its test cases. `seed` decides the draws of patients."""

    @abstractmethod
    def check_validated(self, reply: Any, site: Description, scope: Scope, candidates: int) -> int:
        """Server: hold what `validate` gave against what the site described. Gives its cases."""

    @abstractmethod
    def choose(self, replies: Sequence[Any], sites: Sequence[Description]) -> Validation:
        """Server: the best of a method's candidates."""

    def chosen_tensors(self, validation: Validation, classes: Sequence[str]) -> "Tensors":
        """Server: what a model keeps of `choose`, besides the method's candidate."""
        return {}

    def finished(self, probabilities: "Tensor", model: "Tensors") -> "Tensor":
        """A method's probabilities [candidates, n, ...] under the model's `chosen_tensors`."""
        return probabilities

    def fused(self, probabilities: "Tensor") -> "Tensor":
        """One case's [candidates, classes] from those of its images, [candidates, images, classes].

        It is a mean of logarithms, so that an answer is no surer for having more images.
        """
        if probabilities.shape[1] == 1:
            return probabilities[:, 0]
        each = probabilities.double().clamp(_SUREST, 1 - _SUREST)
        own = (
            each.log().mean(1).softmax(1) if self.has_one_class else each.logit().mean(1).sigmoid()
        )
        return own.to(probabilities.dtype)

    def leanings(self, replies: Mapping[str, Any], chosen: int) -> dict[str, Any]:
        """Server: by site, the mix of classes that the chosen candidate takes for granted there."""
        return {}

    def check_tested(self, reply: Any, site: Description, scope: Scope) -> None:
        """Server: hold a site's test counts against what it described."""
        cases = site.splits["test"]
        columns = [list(groups.values()) for groups in reply.subgroups.values()]
        every = [reply, *(counts for groups in columns for counts in groups)]
        self._check_totals(reply, site, scope)
        if (
            reply.cases != cases
            or any(sum(counts.cases for counts in groups) > cases for groups in columns)
            or not all(bool(each.cases) <= each.patients <= each.cases for each in every)
        ):
            raise miscounted("test")
        for counts in every:
            self._check_counts(counts, scope)
        for routed, known in ((reply.routed, scope.sites), (reply.routed_groups, scope.groups)):
            if routed and sum(routed.values()) != cases:
                raise ValueError("it does not route the test cases that the site described")
            check_known(routed, known)
        if (reply.unfamiliar or 0) > cases or abs(reply.clip_cosine or 0) > 1.001 * cases:
            raise ValueError("its sums are larger than its test cases can give")

    def counted(
        self,
        counts: protocol.ClassCounts,
        labels: NDArray[np.str_],
        given: NDArray[np.str_],
        patients: NDArray[Any],
        seed: int,
        settings: Settings,
    ) -> protocol.ClassCounts:
        """Site: the `counts` of cases with one class each, with what the task adds to them."""
        return counts

    def remarks(self, scores: Mapping[str, Any]) -> list[str]:
        """Sentences on a set of scores, for what its `rows` do not show."""
        return []

    def remarks_on_estimates(self, scores: Mapping[str, Any]) -> list[str]:
        """In place of `remarks`, where the counts are estimated."""
        return []

    def further(self, scores: Mapping[str, Any]) -> list[Rows]:
        """Tables that follow its `rows`, as far as a set of scores can fill them."""
        return []

    def chance(self, site: Description, known: Sequence[str]) -> float:
        """The main score of guessing at a site, among the `known` classes."""
        return 0.0

    @abstractmethod
    def _check_totals(self, reply: Any, site: Description, scope: Scope) -> None: ...

    @abstractmethod
    def _check_counts(self, counts: Any, scope: Scope) -> None:
        """Of all test cases, or of a subgroup."""


IMPOSSIBLE_DRAWS = "its draws of patients cannot have come from its cases"
IMPOSSIBLE_PATIENTS = "its results by patient cannot have come from its cases"


def miscounted(split: protocol.SplitName) -> ValueError:
    return ValueError(f"it does not count the {split} cases that the site described")


def check_known(names: Collection[str], known: Collection[str]) -> None:
    if not set(names) <= set(known):
        raise ValueError("it names a class or a site that the model does not know")
