"""One row of JSON for each image. One that cannot be read has an `error`, and the rest go on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedsim.errors import InputError
from sites.catalogue.case import Case
from sites.imaging import Scan
from sites.inference.answer import Answer
from sites.inference.inputs import Input
from sites.inference.predict.outputs import OutputFolder
from sites.inference.predict.pictures import attention_picture
from sites.inference.trained import TrainedModel, problem_with
from sites.inference.zero_shot import Prompts

Row = dict[str, Any]

_ANSWERED = ("label", "probabilities", "site_weights", "unfamiliar", "frames", "frame_labels")


def predicted_rows(
    model: TrainedModel, inputs: Sequence[Input], masks: Path | None, attention: Path | None
) -> Iterator[Row]:
    """`masks` and `attention` are folders to write into."""
    if masks and not model.segments:
        raise InputError(
            "This model classifies, and draws no masks. Leave out --masks, or train one with "
            "--task segmentation."
        )
    cases = [each.case for each in inputs]
    mask_folder = OutputFolder(masks, cases) if masks else None
    attention_folder = OutputFolder(attention, cases) if attention else None

    def predict(case: Case, scan: Scan) -> Row:
        answer = model.answer(scan, attention=bool(attention_folder))
        row = _answered(model, scan, answer)
        if answer.positive is not None:
            row["positive"] = answer.positive
        if answer.structures is not None:
            row["structures"] = answer.structures
        if mask_folder and answer.mask is not None:
            row["mask"] = str(mask_folder.write_mask(case, scan, answer.mask))
        if attention_folder and answer.attention is not None:
            picture = attention_picture(answer.shown, model.settings, answer.attention)
            row["attention"] = str(attention_folder.write_attention(case, picture))
            if answer.frame is not None:
                row["notes"].append(f"The attention map is that of frame {answer.frame + 1}.")
        return row

    return _rows(model, inputs, predict)


def zero_shot_rows(model: TrainedModel, inputs: Sequence[Input], prompts: Prompts) -> Iterator[Row]:
    def classify(_case: Case, scan: Scan) -> Row:
        answer = replace(model.answer(scan), positive=None)
        each, loop = prompts.probabilities(answer.features), answer.frame is not None
        return _answered(model, scan, answer.among(prompts.texts, each, loop=loop))

    return _rows(model, inputs, classify)


def _answered(model: TrainedModel, scan: Scan, answer: Answer) -> Row:
    return {key: getattr(answer, key) for key in _ANSWERED} | {"notes": model.notes(scan, answer)}


def _rows(
    model: TrainedModel, inputs: Sequence[Input], answer: Callable[[Case, Scan], Row]
) -> Iterator[Row]:
    for case, series, problem in inputs:
        row: Row = dict.fromkeys(_ANSWERED) | {"notes": []}
        try:
            row = row if problem else answer(case, model.read(case))
        except (InputError, FloatingPointError, MemoryError) as error:
            row["error"] = problem_with(case.file, error)
        yield {"file": case.file, "series": series} | row | {"error": row.get("error", problem)}
