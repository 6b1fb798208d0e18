"""One row of JSON for each case, by the model's own classes or by text prompts.

An image that cannot be read has an `error`, and the rest go on.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedsim.backbone import Clip
from fedsim.errors import InputError
from fedsim.statistics.alignment import align
from fedsim.statistics.prototypes import cosine
from fedsim.tasks import task_for
from fedsim.tensors import section
from sites.catalogue.case import Case
from sites.imaging import Scan
from sites.imaging.volumes import affine_of
from sites.inference.answer import Answer, Floats
from sites.inference.batches import FAULTS, Outcome, answer_each
from sites.inference.inputs import Input
from sites.inference.predict.outputs import OutputFolder
from sites.inference.predict.pictures import attention_picture
from sites.inference.predict.seg import NoSegError
from sites.inference.trained import TrainedModel, problem_with

Row = dict[str, Any]

_ANSWERED = ("label", "probabilities", "site_weights", "unfamiliar", "frames", "frame_labels")
_OPTIONAL = ("findings", "positive", "structures")


def predicted_rows(
    model: TrainedModel, inputs: Sequence[Input], masks: Path | None, attention: Path | None
) -> Iterator[Row]:
    """`masks` and `attention` are folders to write into."""
    if masks and not model.task.has_masks:
        raise InputError(
            "This model classifies, and draws no masks. Leave out --masks, or train one with "
            f"--task {task_for('mask').name}."
        )
    cases = [each.case for each in inputs]
    mask_folder = OutputFolder(masks, cases) if masks else None
    attention_folder = OutputFolder(attention, cases) if attention else None

    def predict(case: Case, scan: Scan, answer: Answer) -> Row:
        answer = answer.weighted(model.prevalence)
        row = _answered(model, scan, answer)
        row |= {key: value for key in _OPTIONAL if (value := getattr(answer, key)) is not None}
        if answer.structures is not None and scan.is_volume:
            voxel = abs(float(np.linalg.det(affine_of(scan)))) / 1000
            row["millilitres"] = {name: size * voxel for name, size in answer.structures.items()}
        if mask_folder and answer.mask is not None:
            row["mask"] = str(mask_folder.write_mask(case, scan, answer.mask))
        if mask_folder and answer.mask is not None and scan.sources:
            try:
                structures = model.manifest.classes
                row["seg"] = str(mask_folder.write_seg(case, scan, answer.mask, structures))
            except NoSegError as error:
                row["notes"].append(f"It got no DICOM SEG, as {error}.")
        if attention_folder and answer.attention is not None:
            picture = attention_picture(answer.shown, model.settings, answer.attention)
            row["attention"] = str(attention_folder.write_attention(case, picture))
            if answer.frame is not None:
                row["notes"].append(f"The attention map is that of frame {answer.frame + 1}.")
        return row

    # A file is never replaced by other content, so no pixel of it may depend on its batch.
    return _rows(model, inputs, predict, attention=bool(attention), alone=bool(masks))


class Prompts:
    """The model's features, mapped into CLIP's space, are held against CLIP's of these texts."""

    def __init__(self, model: TrainedModel, texts: Sequence[str], clip: Path | None = None) -> None:
        """`clip` is the CLIP model's folder or checkpoint, if it is not where the run had it."""
        own, settings, device = model.manifest.clip, model.settings.zero_shot, model.backbone.device
        if own is None:
            raise InputError(
                "This model has no map into CLIP's space. Train one with zero_shot.model set, as "
                "in --set zero_shot.model=ViT-B-32 --set zero_shot.weights=laion2b_s34b_b79k."
            )
        self.texts = list(dict.fromkeys(text.strip() for text in texts))
        if len(self.texts) < 2 or not all(self.texts):
            raise InputError(
                "Give two or more different prompts, none of them empty, as in "
                "--prompt 'a benign mass' --prompt 'a malignant mass'."
            )
        if not clip and any(key.startswith("zero_shot.") for key in model.manifest.shortened):
            raise InputError(
                f"The run's CLIP weights were in '{settings.weights or own.name}', on the machine "
                "that exported the model. Give --clip a copy of that folder or checkpoint."
            )
        if clip and not clip.exists():
            raise InputError(f"{clip} does not exist. Give --clip a folder or a checkpoint.")
        if clip and clip.is_dir():
            settings, clip = settings.model_copy(update={"model": str(clip), "weights": None}), None
        loaded = Clip(settings, device, checkpoint=clip)
        if loaded.shape.weights != own.fingerprint:
            raise InputError(
                f"This is another CLIP model than the run had as '{own.name}'. "
                "Give --clip the folder or checkpoint with those weights."
            )
        with torch.no_grad():
            self._embeddings, self._scale = (
                loaded.embed_texts(self.texts).cpu(),
                loaded.logit_scale,
            )
        self._alignment = section("zero_shot", model.model.tensors)

    def probabilities(self, features: Floats) -> Floats:
        """[frames, texts]: CLIP's own softmax over the prompts. Nothing has calibrated it."""
        cosines = cosine(align(self._alignment, torch.from_numpy(features)), self._embeddings)
        return (self._scale * cosines).softmax(1).numpy()


def zero_shot_rows(
    model: TrainedModel, inputs: Sequence[Input], texts: Sequence[str], clip: Path | None
) -> Iterator[Row]:
    prompts = Prompts(model, texts, clip)

    def classify(_case: Case, scan: Scan, answer: Answer) -> Row:
        answer = replace(answer, positive=None, findings=None)
        each, loop = prompts.probabilities(answer.features), answer.frame is not None
        return _answered(model, scan, answer.among(prompts.texts, each, loop=loop))

    return _rows(model, inputs, classify)


def _answered(model: TrainedModel, scan: Scan, answer: Answer) -> Row:
    return {key: getattr(answer, key) for key in _ANSWERED} | {"notes": model.notes(scan, answer)}


def _rows(
    model: TrainedModel,
    inputs: Sequence[Input],
    describe: Callable[[Case, Scan, Answer], Row],
    *,
    attention: bool = False,
    alone: bool = False,
) -> Iterator[Row]:
    def read(each: Input) -> Scan:
        if each.problem:
            raise InputError(each.problem)
        return model.read(each.case)

    def row_of(each: Input, outcome: Outcome) -> Row:
        try:
            if isinstance(outcome, Exception):
                raise outcome
            row = describe(each.case, *outcome) | {"error": None}
        except FAULTS as error:
            problem = problem_with(each.case.file, error)
            row = dict.fromkeys(_ANSWERED) | {"notes": [], "error": problem}
        return {"file": each.case.file, "series": each.series} | row

    cases = defaultdict(list)
    for place, each in enumerate(inputs):
        cases[each.joins or place].append(each)
    ordered = [each for images in cases.values() for each in images]
    outcomes = answer_each(model, ordered, read, attention=attention, alone=alone)
    for images in cases.values():
        own = [*islice(outcomes, len(images))]
        rows = [*map(row_of, images, own)]
        if not model.settings.by_case:
            yield from rows
            continue
        row = next((row for row in rows if row["error"]), rows[0])
        answered = [each for each in own if not isinstance(each, Exception)]
        if images[1:] and not row["error"]:
            plain = replace(answered[0][0], notes=())
            row = row_of(images[0], (plain, model.joined([answer for _, answer in answered])))
        yield _of_a_case(images, rows, row)


def _of_a_case(images: Sequence[Input], rows: Sequence[Row], joined: Row) -> Row:
    """From the `rows` of its images. One that gets no answer leaves the whole case without."""
    first, notes = images[0], joined["notes"]
    if images[1:] and not joined["error"]:
        notes = notes + [
            f"{Path(row['file']).name}: {note}"
            for row in rows
            for note in row["notes"]
            if note not in notes
        ]
    if not first.joins:
        notes = [*notes, "No table beside it gives it a case_id, so it is a case of its own."]
    elif len(images) < first.listed:
        notes = [*notes, f"Only {len(images)} of its case's {first.listed} images were given."]
    files = [each.case.file for each in images]
    drawn = [row["attention"] for row in rows if "attention" in row]
    maps = {"attention": drawn} if drawn else {}
    own = {"case_id": first.case.case_id or None, "file": files[0], "files": files}
    series = ", ".join(dict.fromkeys(each.series for each in images if each.series)) or None
    return own | joined | own | {"series": series, "notes": notes} | maps
