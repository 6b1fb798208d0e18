"""Try an image. Only this page loads torch and the image readers, and only after an upload."""

from pathlib import Path
from typing import TYPE_CHECKING

import streamlit as st

from dashboard.blocks import Blocks, Lead, Note, Notice, Score, Sentences, Swatch, Table
from dashboard.colours import hospitals
from dashboard.runs import Runs
from dashboard.screen import draw
from dashboard.wording import amount, listed
from fedsim.errors import FedsimError
from server.reports import Report
from server.store.workspace import Workspace

if TYPE_CHECKING:
    from PIL.Image import Image

    from sites.imaging import Scan
    from sites.inference.trained import Answer, TrainedModel

_MOST_HOSPITALS = 5


def try_an_image(runs: Runs, report: Report) -> None:
    if report["status"] != "finished":
        draw([Notice("info", "An image can be tried once the run has finished.")])
        return
    known = listed(report["classes"], most=12)
    scope = (
        f"The structures that the model can outline: {known}."
        if report["task"] == "segmentation"
        else f"The model knows only {known}. It answers with one of them, whatever it is shown."
    )
    draw([Lead(scope)])
    upload = st.file_uploader("A picture, a DICOM file or a NIfTI file")
    draw([Note("It is read on the computer that runs this dashboard, and is not kept.")])
    if upload is None:
        return
    try:
        model = _model(runs.workspace.folder, report["run"])
        with st.spinner("Looking at the image. A 3D scan takes longer.", show_time=True):
            scan = model.read_upload(upload.name, upload.getvalue())
            answer = model.answer(scan, attention=not model.segments)
    except FedsimError as error:
        draw([Notice("error", str(error))])
        return
    except MemoryError:
        draw([Notice("error", "There is not enough memory for this image. Try a smaller one.")])
        return
    except FloatingPointError:
        draw([Notice("error", "The model has no answer for this image. Check its pixel values.")])
        return
    draw(_verdict(report, answer))
    pictures, numbers = st.columns([3, 2], gap="large")
    with pictures:
        _pictures(model, scan, answer)
    with numbers:
        draw(_numbers(report, answer, "Voxels" if scan.is_volume else "Pixels"), report["run"])


@st.cache_resource(max_entries=1, show_spinner="Loading the model. The first image takes longest.")
def _model(folder: Path, run_id: str) -> "TrainedModel":
    from server.export import export_of
    from sites.inference.trained import TrainedModel

    return TrainedModel(export_of(Workspace(folder), run_id))


def _verdict(report: Report, answer: "Answer") -> Blocks:
    if answer.unfamiliar:
        yield Notice(
            "error",
            "This image is unlike those of every hospital that taught the model. "
            "Do not trust the answer, however sure it looks.",
        )
    elif answer.unfamiliar is None:
        yield Notice("info", "This model cannot tell whether an image is unlike those it knows.")
    lines = []
    if answer.label is not None and answer.probabilities:
        chance = amount(Score(answer.probabilities[answer.label]))
        lines.append(f"The model's answer is {answer.label}, with a probability of {chance}.")
    if answer.positive is not None:
        diseases = listed(report["settings"]["positive"], "or")
        lines.append(
            f"Screening for {diseases} would {'flag' if answer.positive else 'not flag'} this "
            "image. It has a threshold of its own, so it can differ from that answer."
        )
    if answer.structures is not None:
        found = listed(name for name, size in answer.structures.items() if size)
        lines.append(f"The model outlined {found or 'nothing'}.")
    if (weights := answer.site_weights) and not answer.unfamiliar:
        lines.append(f"The image looks most like those of {max(weights, key=weights.__getitem__)}.")
    yield Sentences(lines)


def _pictures(model: "TrainedModel", scan: "Scan", answer: "Answer") -> None:
    from sites.inference.pictures import attention_picture, mask_picture, plain_picture

    pictures: dict[str, Image] = {"Your image": plain_picture(scan, model.settings)}
    if answer.mask is not None:
        pictures["The model's outline"] = mask_picture(scan, model.settings, answer.mask)
    if answer.attention is not None:
        pictures["Where the model looked"] = attention_picture(
            scan, model.settings, answer.attention
        )
    places = [st.container()] * len(pictures) if scan.is_volume else st.columns(len(pictures))
    for place, (caption, picture) in zip(places, pictures.items(), strict=True):
        place.image(picture, caption, width="stretch", output_format="PNG")
    if scan.is_volume:
        draw([Note("Axial, coronal and sagittal. The patient's right, or front, is on the left.")])
    if answer.attention is not None:
        draw([Note("Brighter areas drew more attention. They need not be where a lesion is.")])


def _numbers(report: Report, answer: "Answer", unit: str) -> Blocks:
    if answer.probabilities:
        rows = _ranked(answer.probabilities)
        yield Table("answer", ["Diagnosis", "Probability"], [[n, Score(p)] for n, p in rows])
    if answer.structures:
        sizes = enumerate(answer.structures.items(), start=1)
        yield Table(
            "answer", ["Structure", unit], [[Swatch(n, _colour(i)), s] for i, (n, s) in sizes]
        )
    if answer.site_weights:
        known, rows = hospitals(report), _ranked(answer.site_weights)[:_MOST_HOSPITALS]
        yield Table("likeness", ["Looks like", "Weight"], [[known[n], Score(w)] for n, w in rows])


def _ranked(shares: dict[str, float]) -> list[tuple[str, float]]:
    return sorted(shares.items(), key=lambda item: -item[1])


def _colour(value: int) -> str:
    from sites.inference.pictures import structure_colour

    return "#" + "".join(f"{round(255 * part):02x}" for part in structure_colour(value))
