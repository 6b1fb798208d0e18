"""A cine loop is judged by all of its frames."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageSequence

import fedsim
from fedsim.io.export import Export
from sites.catalogue.case import Case
from sites.inference.trained import TrainedModel
from tests.sites.imaging import builders


def write_loop(path, files):
    frames = np.stack([np.array(Image.open(file)) for file in files])
    return builders.save(builders.image(frames, "RGB", Modality="US", FrameTime=40), path)


@pytest.fixture
def stills(classifier):
    return {"red": classifier.data / "north/images/000.png"} | {
        "blue": classifier.data / "east/images/000.png"
    }


def test_a_lesion_outside_the_middle_frame_is_found(command, classifier, stills, tmp_path):
    write_loop(tmp_path / "loop.dcm", [stills["blue" if i == 4 else "red"] for i in range(9)])
    loop, red, blue = fedsim.load_model(classifier.model).predict(["loop.dcm", *stills.values()])
    assert (loop["label"], loop["positive"], loop["frames"], red["frames"]) == (
        "red",
        True,
        9,
        None,
    )
    assert loop["frame_labels"] == {"red": 8, "blue": 1, "ash": 0, "slate": 0}
    mean = (8 * red["probabilities"]["red"] + blue["probabilities"]["red"]) / 9
    assert loop["probabilities"]["red"] == pytest.approx(mean, abs=1e-3)
    said = "All 9 frames were judged: 8 red, 1 blue."
    assert f"loop.dcm: {said}" in command("predict", classifier.model, "loop.dcm").out
    table = command("predict", classifier.model, stills["red"], "loop.dcm", "--csv").out
    _, row = csv.DictReader(table.splitlines())
    assert (row["frames_red"], row["notes"].startswith(said)) == ("8", True)


def test_one_suspicious_frame_is_flagged_and_evaluate_agrees(command, classifier, stills, tmp_path):
    Image.new("RGB", (16, 16)).save("black.png")
    frames = [stills["blue"]] * 20 + ["black.png"] + [stills["blue"]] * 19
    write_loop(tmp_path / "west/red/brief.dcm", [*frames, stills["red"]])
    write_loop(tmp_path / "west/blue/none.dcm", frames)
    none, brief = fedsim.load_model(classifier.model).predict("west", attention="maps")
    assert [(row["label"], row["positive"]) for row in (none, brief)] == [
        ("blue", False),
        ("blue", True),
    ]
    assert "All 41 frames but 1 blank" in brief["notes"][0]
    assert "frame 41" in brief["notes"][-1]
    scores = json.loads(command("evaluate", classifier.model, "west", "--json").out)["pooled"]
    assert scores["confusion"] == {"blue": {"blue": 1}, "red": {"blue": 1}}
    assert (scores["screening"]["missed"], scores["screening"]["false_alarms"]) == (0, 0)
    assert "Cine loops (2) were judged by all" in (tmp_path / "evaluation.html").read_text()


def test_a_frame_that_was_chosen_for_training_is_kept_to(classifier, stills, tmp_path):
    export = Export.read(classifier.model)
    export.manifest.preprocessing["image"]["frame"] = "first"
    model = TrainedModel(replace(export), device="cpu")
    write_loop(tmp_path / "loop.dcm", [stills["blue"], stills["red"], stills["red"]])
    scan = model.read(Case("loop.dcm", ""))
    answer = model.answer(scan)
    assert (answer.label, answer.frames) == ("blue", 1)
    assert "only the first was judged" in model.notes(scan, answer)[0]


def test_each_frame_is_outlined(segmenter, tmp_path):
    files = [segmenter.data / f"east/{index}.png" for index in (1, 0, 2)]
    write_loop(tmp_path / "loop.dcm", files)
    model = fedsim.load_model(segmenter.model)
    (loop,), alone = model.predict("loop.dcm", masks="a"), model.predict(files, masks="b")
    with Image.open(loop["mask"]) as mask:
        pages = np.stack([np.array(page) for page in ImageSequence.Iterator(mask)])
    assert np.mean(pages == np.stack([np.array(Image.open(row["mask"])) for row in alone])) > 0.999
    assert loop["structures"]["red"] == (pages == 1 + model.classes.index("red")).sum() > 0
    assert model.predict("loop.dcm", masks="a") == [loop]
