"""The settings that every method has, and the presets.

A method adds sections of its own by subclassing `Settings`, so a setting that the chosen method
would not read is refused like any other unknown key. So is one that is idle: known, but without
effect beside the others.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    model_validator,
)

from fedsim.settings.spelling import tidy_label

Schedule = Literal["chronological", "listed", "reverse", "shuffled", "joint"]
Period = Literal["year", "quarter", "month"]
PERIOD = "schedule.period"
TaskName = Literal["classification", "segmentation", "multilabel", "ordinal"]
Precision = Literal["auto", "float32", "bfloat16"]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[float, Field(gt=0, le=1e5)]
_FROM_LIST = Field(strict=False)  # TOML and JSON have no tuples.
_Side = Annotated[int, Field(ge=1, le=1024)]
Voxels = Annotated[tuple[_Side, _Side, _Side], _FROM_LIST]
Names = Annotated[
    tuple[Annotated[str, Field(min_length=1, max_length=200)], ...],
    BeforeValidator(lambda v: tuple(map(str, v if isinstance(v, list | tuple) else [v]))),
]
"""A list, or one name. Classes are often called by numbers."""
Idle = dict[str, str]
"""Settings that would change nothing, each with the reason. A name may end in *, as in `head.*`."""


def idle_if(condition: object, reason: str, *names: str) -> Idle:
    return dict.fromkeys(names if condition else (), reason)


_MODALITIES = (
    *("CT", "MR", "US", "CR", "DX", "MG", "PT", "NM", "XA", "RF", "ES", "OP", "OPT", "OCT"),
    *("IO", "PX", "SM", "GM", "XC", "DMS", "IVUS", "OT"),
)


class Section(BaseModel):
    """A frozen group of settings that refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    def idle_keys(self) -> Idle:
        """Its own, and its sections', as far as its values tell."""
        return {
            f"{name}.{key}": reason
            for name, section in self
            if isinstance(section, Section)
            for key, reason in section.idle_keys().items()
        }


def _blocks(value: object) -> object:
    if not (value in (None, "all") or (type(value) is int and value >= 1)):
        raise ValueError(f"backbone.top_blocks is {value!r}, but it should be 1 or more, or all")
    return value


class BackboneSettings(Section):
    name: str = Field("facebook/dinov2-small", min_length=1)
    top_blocks: Annotated[int | Literal["all"] | None, PlainValidator(_blocks)] = None
    precision: Precision = "auto"
    version: Literal[1, 2] = 2
    """Of the rules for reading a checkpoint. A model keeps the one that it learnt under."""


class ImageSettings(Section):
    size: int = Field(168, ge=8, le=2048)
    fit: Literal["stretch", "crop", "pad"] = "stretch"
    frame: Literal["middle", "first", "last", "mean"] = "middle"
    volume: int | None = Field(None, ge=0)
    use_file_window: bool = False
    window: Annotated[tuple[float, Positive], _FROM_LIST] | None = None
    percentiles: Annotated[tuple[float, float], _FROM_LIST] = (0.5, 99.5)
    modality: str | None = None
    """DICOM's code for what the images are, such as CT, where the files do not say."""
    version: Literal[1, 2] = 2
    """Of the rules from stored values to brightness. A model keeps the one that it learnt under."""

    @model_validator(mode="after")
    def _rising(self) -> Self:
        if not 0 <= self.percentiles[0] < self.percentiles[1] <= 100:
            raise ValueError("image.percentiles must rise within 0 to 100, as in [0.5, 99.5]")
        if self.modality is not None and self.modality.upper() not in _MODALITIES:
            raise ValueError(
                f"image.modality is {self.modality!r}, but it should be DICOM's code for what the "
                f"images are: {', '.join(_MODALITIES[:-1])}, or OT for anything else"
            )
        return self

    def idle_keys(self) -> Idle:
        other = self.modality and self.modality.upper() != "CT"
        idle = idle_if(other, f"it is for CT, and image.modality is {self.modality}", "window")
        return idle | idle_if(self.window, "image.window takes its place", "use_file_window")


class VolumeSettings(Section):
    """Each triple runs left to right, back to front and feet to head."""

    size: Voxels = (84, 84, 32)
    patch: Voxels = (14, 14, 8)
    field: Annotated[tuple[Positive, Positive, Positive], _FROM_LIST] | None = None
    embedding: Literal["inflated", "slices", "random"] = "slices"

    @model_validator(mode="after")
    def _whole_patches(self) -> Self:
        if any(voxels % step for voxels, step in zip(self.size, self.patch, strict=True)):
            raise ValueError(f"volume.size must be a multiple of volume.patch, {list(self.patch)}")
        return self


class RegionSettings(Section):
    by: Annotated[
        Literal["mask", "box"] | None, BeforeValidator(lambda v: None if v == "none" else v)
    ] = None
    """The column of each site's table to which an image is cropped."""
    margin: float = Field(0.1, ge=0, le=10)
    """Kept on every side, as a share of the region's longest side."""

    def idle_keys(self) -> Idle:
        return idle_if(not self.by, "region.by is not set", "margin")


class SplitSettings(Section):
    seed: Seed | None = None
    validation: float = Field(0.1, ge=0, lt=1)
    test: float = Field(0.2, ge=0, lt=1)
    by: Literal["patient", "image"] = "patient"
    folds: int | None = Field(None, ge=2, le=100)
    fold: int = Field(1, ge=1)
    version: Literal[1, 2, 3] = 2
    """Of the rule that gives each patient a split. A run keeps the one that it began with.

    3 is 2 without its moves for small classes, through which one patient could shift another.
    """

    @property
    def test_share(self) -> float:
        return 1 / self.folds if self.folds else self.test

    @model_validator(mode="after")
    def _leave_some_for_training(self) -> Self:
        if self.validation + self.test_share >= 1:
            test = "1 / split.folds" if self.folds else "split.test"
            raise ValueError(f"split.validation and {test} must add up to less than 1")
        if self.fold > (self.folds or 1):
            raise ValueError("split.fold needs split.folds, and must not exceed it")
        return self

    def idle_keys(self) -> Idle:
        if self.folds:
            return {"test": "with split.folds, one fold is the test set"}
        return {"fold": "split.folds is not set"}


class TrainSettings(Section):
    epochs: int = Field(6, ge=1)
    epochs_per_round: int = Field(1, ge=1)
    batch_size: int = Field(32, ge=1)
    learning_rate: float = Field(2e-3, gt=0)
    weight_decay: float = Field(0.01, ge=0)
    clip_norm: float = Field(1.0, gt=0)
    logit_scale: float = Field(16.0, gt=0)
    balance_classes: bool = True
    patch_share: float = Field(1.0, gt=0, le=1)

    @property
    def rounds(self) -> int:
        return -(-self.epochs // self.epochs_per_round)

    def epochs_of(self, round_number: int) -> range:
        """The epochs, counted from 0, of a round, counted from 1."""
        first = (round_number - 1) * self.epochs_per_round
        return range(first, min(first + self.epochs_per_round, self.epochs))


class EvaluationSettings(Section):
    every: int = Field(1, ge=1)
    """Stages between those that calibrate and test at all sites."""


class AbsenceSettings(Section):
    """For a site that does not answer, which only happens on a SuperLink."""

    deadline: float = Field(900.0, gt=0)
    policy: Literal["stop", "skip"] = "stop"


class ZeroShotSettings(Section):
    model: str | None = Field(None, min_length=1)
    weights: str | None = Field(None, min_length=1)
    ridge: float = Field(100.0, gt=0)
    version: Literal[1, 2] = 2
    """As `backbone.version`. Under 1 the name alone decides between GELU and QuickGELU."""

    @model_validator(mode="after")
    def _weights_of_a_model(self) -> Self:
        if self.weights and not self.model:
            raise ValueError("zero_shot.weights needs zero_shot.model, such as ViT-B-32")
        return self

    def idle_keys(self) -> Idle:
        return idle_if(not self.model, "zero_shot.model is not set", "weights", "ridge", "version")


DEFAULT_EPSILON, DEFAULT_DELTA = 8.0, 1e-5
NO_NOISE = "none"


def _epsilon(value: object) -> float | None:
    if str(value).lower() in (NO_NOISE, "inf"):
        return None
    if isinstance(value, bool) or not (isinstance(value, int | float) and 0.1 <= value <= 100):
        raise ValueError(
            f"privacy.epsilon is {value!r}, but it should be a number from 0.1 to 100, or "
            f'"{NO_NOISE}" for no noise'
        )
    return float(value)


Epsilon = Annotated[float | None, BeforeValidator(_epsilon)]
Delta = Annotated[float, Field(ge=1e-10, le=0.01)]


class PrivacySettings(Section):
    epsilon: Epsilon = None
    delta: Delta = DEFAULT_DELTA
    exact_counts: bool = True
    """With an epsilon it concerns the test counts alone."""
    classes: Names = ()
    subgroup_values: Names = ()

    @property
    def guarded(self) -> bool:
        """Whether sites keep their exact counts, go by the public lists, and sum securely."""
        return self.epsilon is not None or not self.exact_counts

    @property
    def sends_fingerprints(self) -> bool:
        """Of the sites' data. Under noise a hash would tell of anyone, so they send tokens."""
        return self.epsilon is None or self.exact_counts

    @model_validator(mode="after")
    def _each_once(self) -> Self:
        for key in ("classes", "subgroup_values"):
            if len({name.casefold() for name in getattr(self, key)}) < len(getattr(self, key)):
                raise ValueError(f"privacy.{key} names something twice")
        return self

    def idle_keys(self) -> Idle:
        exact = "the sites send their exact counts"
        return (
            idle_if(self.epsilon is None, "privacy.epsilon is not set", "delta")
            | idle_if(not self.guarded, exact, "classes")
            | idle_if(self.exact_counts, exact, "subgroup_values")
        )


def _grades(given: tuple[str, ...]) -> tuple[str, ...]:
    grades = tuple(map(tidy_label, given))
    if len({*grades}) < len(grades):
        raise ValueError("grades names something twice")
    return grades


class Settings(Section):
    model_config = ConfigDict(serialize_by_alias=True)

    method: str = "routed"
    task: TaskName = "classification"
    schedule: Schedule = "chronological"
    period: Period | None = Field(None, alias=PERIOD)
    """`schedule` holds a name, so this cannot lie in a section of its own."""
    rotation: int = Field(0, ge=0)
    seed: Seed = 0
    min_class_size: int = Field(3, ge=1)
    skip_bad_files: bool = False
    positive: Names = ()
    negative: Names = ()
    grades: Annotated[Names, AfterValidator(_grades)] = ()
    target_sensitivity: float = Field(0.9, gt=0, le=1)
    subgroups: Names = ()
    save_case_scores: bool = False
    by_case: bool = False
    """Whether the images that share a `case_id` get one answer."""
    region: RegionSettings = RegionSettings()
    backbone: BackboneSettings = BackboneSettings()
    image: ImageSettings = ImageSettings()
    volume: VolumeSettings = VolumeSettings()
    split: SplitSettings = SplitSettings()
    train: TrainSettings = TrainSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    absence: AbsenceSettings = AbsenceSettings()
    zero_shot: ZeroShotSettings = ZeroShotSettings()
    privacy: PrivacySettings = PrivacySettings()

    @model_validator(mode="after")
    def _cases_stay_whole(self) -> Self:
        if self.by_case and self.split.by == "image":
            raise ValueError("by_case keeps a case's images in one split, so leave out split.by")
        return self

    @property
    def split_seed(self) -> int:
        return self.seed if self.split.seed is None else self.split.seed

    @property
    def reads_summaries(self) -> bool:
        """Whether the method needs `Frozen.summaries`."""
        return False

    def idle_keys(self) -> Idle:
        screening, turns = ("negative", "target_sensitivity"), ("rotation", "evaluation.every")
        joint = self.schedule == "joint"
        return (
            super().idle_keys()
            | idle_if(not self.positive, "positive names no malignant class", *screening)
            | idle_if(joint, "under the schedule joint all sites train in one stage", *turns)
        )


ADDED_SETTINGS: dict[str, Any] = {
    "train.patch_share": 1.0,
    "head.blocks": [],
    "head.adapted": False,
    "head.version": 1,
    "train.repeats": 1,
    "train.dropout": 0.0,
    "decoder.unet": False,
    "decoder.cells": 8,
    "negative": [],
    "grades": [],
    "by_case": False,
    "region.by": None,
    "region.margin": 0.1,
    PERIOD: None,
    "image.modality": None,
    "image.version": 1,
    "split.version": 1,
    "backbone.version": 1,
    "zero_shot.version": 1,
    "privacy.epsilon": None,
    "privacy.delta": DEFAULT_DELTA,
    "privacy.exact_counts": True,
    "privacy.classes": [],
    "privacy.subgroup_values": [],
}
"""Those that some stored runs and models lack, with the values that do what was done then."""

WITH_NOISE: dict[str, Any] = {"privacy.exact_counts": False, "split.version": 3}
"""The defaults of a run that has an epsilon."""
DEPLOYED: dict[str, Any] = {"privacy.epsilon": DEFAULT_EPSILON, "privacy.exact_counts": False}
"""The defaults of a deployment: what a hospital allows unless it says otherwise."""

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "quick": {"image.size": 112, "train.repeats": 1},
    "paper": {
        "backbone.name": "google/vit-base-patch16-224",
        "backbone.top_blocks": 12,
        "image.size": 224,
        "volume.size": [112, 56, 32],
        "volume.patch": [16, 8, 8],
        "volume.embedding": "inflated",
        "train.epochs": 20,
        "train.batch_size": 64,
        "train.learning_rate": 0.03,
        "train.balance_classes": False,
        "adapter.min_rank": 4,
        "adapter.max_rank": 128,
        "adapter.sparsity": 1.0,
        # The paper's factor r_max / sum(m) reaches 32, and at its learning rate all features then
        # collapse into one. The authors' code has 16 / r_max, on an input that it normalises across
        # 197 tokens, which takes off another factor of about 16. Ours peaks at that.
        "adapter.scale": 1 / 4096,
        "fusion.alpha_init": 0.1,
        "head.blocks": [],
        "head.adapted": False,
    },
}
