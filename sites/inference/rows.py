"""One row of JSON for each image. One that cannot be read has an `error`, and the rest go on."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fedsim.errors import InputError
from sites.case import Case
from sites.imaging import Scan
from sites.inference.outputs import OutputFolder
from sites.inference.pictures import attention_picture
from sites.inference.trained import Answer, TrainedModel
from sites.inference.zero_shot import Prompts

Row = dict[str, Any]

_ANSWERED = ("label", "probabilities", "site_weights", "unfamiliar")


def predicted_rows(
    model: TrainedModel, cases: Sequence[Case], masks: Path | None, attention: Path | None
) -> Iterator[Row]:
    """`masks` and `attention` are folders to write into."""
    if masks and not model.segments:
        raise InputError(
            "This model classifies, and draws no masks. Leave out --masks, or train one with "
            "--task segmentation."
        )
    mask_folder = OutputFolder(masks, cases) if masks else None
    attention_folder = OutputFolder(attention, cases) if attention else None

    def predict(case: Case, scan: Scan) -> Row:
        answer = model.answer(scan, attention=bool(attention_folder))
        row = _answered(answer)
        if answer.positive is not None:
            row["positive"] = answer.positive
        if answer.structures is not None:
            row["structures"] = answer.structures
        if mask_folder and answer.mask is not None:
            row["mask"] = str(mask_folder.write_mask(case, scan, answer.mask))
        if attention_folder and answer.attention is not None:
            picture = attention_picture(scan, model.settings, answer.attention)
            row["attention"] = str(attention_folder.write_attention(case, picture))
        return row

    return _rows(model, cases, predict)


def zero_shot_rows(model: TrainedModel, cases: Sequence[Case], prompts: Prompts) -> Iterator[Row]:
    def classify(_case: Case, scan: Scan) -> Row:
        answer = model.answer(scan)
        probabilities = prompts.probabilities(answer.features)
        label = max(probabilities, key=probabilities.__getitem__)
        return _answered(answer) | {"label": label, "probabilities": probabilities}

    return _rows(model, cases, classify)


def _answered(answer: Answer) -> Row:
    return {key: getattr(answer, key) for key in _ANSWERED}


def _rows(
    model: TrainedModel, cases: Sequence[Case], answer: Callable[[Case, Scan], Row]
) -> Iterator[Row]:
    for case in cases:
        try:
            row = answer(case, model.read(case)) | {"error": None}
        except (InputError, FloatingPointError, MemoryError) as error:
            row = dict.fromkeys(_ANSWERED) | {"error": _problem(case, error)}
        yield {"file": case.file} | row


def _problem(case: Case, error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"There is not enough memory for {case.file}. Free some, or give --device cpu."
    if isinstance(error, FloatingPointError):
        return f"{case.file} gives values that are not finite. Check the image."
    return str(error)
