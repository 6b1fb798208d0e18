"""Try an image. Only this page loads torch and the image readers, and only after an upload."""

from base64 import b64encode
from pathlib import Path
from typing import TYPE_CHECKING

import streamlit as st
from streamlit.runtime.memory_uploaded_file_manager import MemoryUploadedFileManager
from streamlit.runtime.scriptrunner import get_script_run_ctx

from dashboard.blocks import Blocks, Cell, Lead, Note, Notice, Score, Sentences, Swatch, Table
from dashboard.reading import hospitals, is_alone, task_of
from dashboard.runs import Runs
from dashboard.screen.elements import draw
from dashboard.wording import amount, diseases, listed
from fedsim.errors import FedsimError, InputError
from fedsim.methods.registry import CAVEATS, KEEPING
from server.reporting.reports import Report
from server.store import Workspace

if TYPE_CHECKING:
    from sites.inference.answer import Answer
    from sites.inference.trained import TrainedModel

_MOST_HOSPITALS = 5
_LONGEST_SIDE = 1024
_UNFAMILIAR = (
    "This image is unlike those of every hospital that taught the model. "
    "Do not trust the answer, however sure it looks."
)
_UNSURE = "This model cannot tell whether an image is unlike those it knows."
_NO_MODEL = (
    "In this run each hospital trained a model of its own, so there is no one model to try. "
    "Choose a run of another method."
)


def try_an_image(runs: Runs, report: Report) -> None:
    if is_alone(report):
        draw([Notice("info", _NO_MODEL)])
        return
    if report["method"] in KEEPING:
        refusal = "So it has no model to try. Choose a run of another method."
        draw([Notice("info", f"{CAVEATS[report['method']]} {refusal}")])
        return
    if kind := report["settings"].get("region", {}).get("by"):
        refusal = f"This model needs a {kind} for each image. Export it, and use 'fedsim predict'."
        draw([Notice("info", refusal)])
        return
    if report["status"] != "finished":
        draw([Notice("info", "An image can be tried once the run has finished.")])
        return
    draw([Lead(task_of(report).words.scope.format(names=listed(report["classes"], most=12)))])
    site = _hospital(report)
    key = f"upload-{st.session_state.setdefault('uploads', 0)}"
    st.file_uploader(f"Choose {_wanted(report)}", key=key, on_change=_take, args=(key,))
    draw([Note("It is read on the computer that runs this dashboard, and is not kept.")])
    if (upload := st.session_state.pop("upload", None)) is None:
        return
    try:
        _show(report, _model(runs.workspace.folder, report["run"]), site, *upload)
    except MemoryError:
        draw([Notice("error", "There is not enough memory for this image. Try a smaller one.")])
    except FedsimError as error:
        draw([Notice("error", str(error))])
    except FloatingPointError:
        draw([Notice("error", "The model has no answer for this image. Check its pixel values.")])


def _hospital(report: Report) -> str | None:
    """The one whose mix of diagnoses the probabilities are to follow."""
    if not (known := report["stages"][-1]["leanings"]):
        return None
    sites: list[str] = [name for name in report["order"] if name in known]
    label = "First choose the patient's hospital, for probabilities that fit its mix of diagnoses"
    empty = "None: the probabilities are not weighted"
    return st.selectbox(label, sites, index=None, placeholder=empty)


def _wanted(report: Report) -> str:
    if len(report["software"]["shape"]["grid"]) == 3:
        return (
            "a whole volume in one file: NIfTI (.nii or .nii.gz), .nrrd, .mha or multi-frame DICOM"
        )
    return "a 2D image or a cine loop: PNG, JPEG, TIFF, BMP or DICOM"


def _take(key: str) -> None:
    """Streamlit would hold the file for as long as the session, which outlives its tab."""
    file, context = st.session_state.pop(key, None), get_script_run_ctx()
    if file is None:  # The watch for news reports the same upload again.
        return
    st.session_state["uploads"] += 1
    st.session_state["upload"] = file.name, file.getvalue()
    if context and isinstance(context.uploaded_file_mgr, MemoryUploadedFileManager):
        context.uploaded_file_mgr.remove_session_files(context.session_id)


@st.cache_resource(max_entries=1, show_spinner="Loading the model. The first image takes longest.")
def _model(folder: Path, run_id: str) -> "TrainedModel":
    from server.reporting.export import export_of
    from sites.inference.trained import TrainedModel

    return TrainedModel(export_of(Workspace(folder), run_id))


def _show(
    report: Report, model: "TrainedModel", site: str | None, name: str, content: bytes
) -> None:
    from sites.inference.inputs import read_upload

    with st.spinner("Looking at the image. A large one takes longer.", show_time=True):
        try:
            scan, series = read_upload(model, name, content)
        except InputError as error:
            raise InputError(f"{error} Choose another file: {_wanted(report)}.") from None
        answer = model.answer(scan, attention=not model.task.has_masks)
        answer = answer.weighted(None if site is None else model.site_prevalences[site])
        pictures = _pictures(model, answer)
    about, notes = f"{name}, series {series}" if series else name, model.notes(scan, answer)
    draw([Note(f"File: {about}"), *_verdict(report, answer, notes)])
    left, right = st.columns([3, 2], gap="large")
    with left:
        places = [st.container()] * len(pictures) if scan.is_volume else st.columns(len(pictures))
        for place, (caption, picture) in zip(places, pictures.items(), strict=True):
            place.image(picture, caption, width="stretch")
        draw(_captions(answer))
    with right:
        draw(_numbers(report, answer, about, notes), report["run"])


def _warning(answer: "Answer") -> str:
    return {True: _UNFAMILIAR, None: _UNSURE, False: ""}[answer.unfamiliar]


def _verdict(report: Report, answer: "Answer", notes: list[str]) -> Blocks:
    if warning := _warning(answer):
        yield Notice("error" if answer.unfamiliar else "info", warning)
    lines = []
    if answer.label is not None and answer.probabilities:
        chance = amount(Score(answer.probabilities[answer.label]))
        lines.append(f"The model's answer is {answer.label}, with a probability of {chance}.")
    if answer.findings is not None:
        lines.append(
            f"The model reports {listed(answer.findings) or 'none of its findings'}. Each "
            "probability is that among cases of which half have the finding, so the true risk of a "
            "rare one is lower."
        )
    if answer.positive is not None:
        flag = "flag" if answer.positive else "not flag"
        lines.append(
            f"Screening for {diseases(report)} would {flag} this image. "
            "It has a threshold of its own, so it can differ from that answer."
        )
    if answer.structures is not None:
        found = listed(name for name, size in answer.structures.items() if size)
        lines.append(f"The model outlined {found or 'nothing'}.")
    if likeness := _likeness(answer):
        lines.append(f"The image looks most like those of {likeness[0][0]}.")
    yield Sentences([*lines, *notes])


def _likeness(answer: "Answer") -> list[tuple[str, float]]:
    """The weights add up to 1 whatever is shown, so they mean nothing for a strange image."""
    weights = answer.site_weights or {}
    return [] if answer.unfamiliar or len(weights) < 2 else _ranked(weights)[:_MOST_HOSPITALS]


def _pictures(model: "TrainedModel", answer: "Answer") -> dict[str, str]:
    """As addresses that hold them: Streamlit would serve its own long after the tab has closed."""
    from sites.inference.predict import pictures

    scan, settings = answer.shown, model.settings
    step = -(-max(scan.pixels.shape[1:3]) // _LONGEST_SIDE)
    made = {"Your image": pictures.plain_picture(scan, settings, step)}
    if answer.mask is not None:
        mask = answer.mask if answer.frame is None else answer.mask[answer.frame]
        made["The model's outline"] = pictures.mask_picture(scan, settings, mask, step)
    if (looks := answer.attention) is not None:
        made["Where the model looked"] = pictures.attention_picture(scan, settings, looks, step)
    return {
        caption: f"data:image/png;base64,{b64encode(pictures.png(picture)).decode()}"
        for caption, picture in made.items()
    }


def _captions(answer: "Answer") -> Blocks:
    if answer.shown.is_volume:
        yield Note("Axial, coronal and sagittal. The patient's right, or front, is on the left.")
    if answer.frame is not None:
        why = "which speaks most for that answer"
        if answer.mask is not None or answer.positive:
            why = "the most suspicious" if answer.positive else "which has the largest outline"
        yield Note(f"This is frame {answer.frame + 1}, {why}.")
    if answer.attention is not None:
        yield Note("Brighter areas drew more attention. They need not be where a lesion is.")


def _numbers(report: Report, answer: "Answer", file: str, notes: list[str]) -> Blocks:
    facts = {"File": file, "Warning": _warning(answer), "Note": " ".join(notes)}
    about = {title: text for title, text in facts.items() if text}
    thing = task_of(report).words.thing.capitalize()
    rows: list[list[Cell]]
    if answer.probabilities:
        rows = [[name, Score(share)] for name, share in _ranked(answer.probabilities)]
        yield Table("answer", [thing, "Probability"], rows, about=about)
    if answer.structures:
        unit = "Voxels" if answer.shown.is_volume else "Pixels"
        sizes = enumerate(answer.structures.items(), start=1)
        rows = [[Swatch(name, _colour(value)), size] for value, (name, size) in sizes]
        yield Table("answer", [thing, unit], rows, about=about)
    if likeness := _likeness(answer):
        known = hospitals(report)
        rows = [[known[name], Score(weight)] for name, weight in likeness]
        yield Table("likeness", ["Looks like", "Weight"], rows, about=about)


def _ranked(shares: dict[str, float]) -> list[tuple[str, float]]:
    return sorted(shares.items(), key=lambda item: -item[1])


def _colour(value: int) -> str:
    from sites.inference.predict.pictures import structure_colour

    return "#" + "".join(f"{round(255 * part):02x}" for part in structure_colour(value))
