import json
import shutil
import socket
import tempfile

import pytest
from sklearn.metrics import balanced_accuracy_score, recall_score

import fedsim
from tests.helpers import write_masked_site, write_site
from tests.models.test_export import held_out
from tests.server.test_volumes import write_volumes


@pytest.fixture
def evaluate(command):
    def run(*arguments):
        result = command("evaluate", *arguments, "--json")
        assert result.code == 0, result.err
        return json.loads(result.out)

    return run


def test_a_newcomers_scores_are_those_of_its_predictions(
    evaluate, classifier, tmp_path, monkeypatch
):
    site, scratch = tmp_path / "<i>west", tmp_path / "temporary"
    rows = write_site(site, {"red": 8, "ash": 12, "slate": 12, "<b>": 4}, border=60, split="train")
    (site / rows.pop()["file"]).write_text("no picture")
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it went online"))
    before = {*tmp_path.rglob("*")}
    result = evaluate(classifier.model, site, "--negative", "<b>", "--skip-bad-files")
    assert {*tmp_path.rglob("*")} - before == {tmp_path / "evaluation.html"}

    answers = fedsim.load_model(classifier.model).predict(site / row["file"] for row in rows)
    true, said = [row["label"] for row in rows], [answer["label"] for answer in answers]
    scores, ash = result["pooled"], result["pooled"]["classes"]["ash"]
    sides = recall_score([t == "ash" for t in true], [s == "ash" for s in said], average=None)
    assert [ash["specificity"], ash["sensitivity"]] == pytest.approx(sides)
    low, high = ash["intervals"]["specificity"]
    assert low < ash["specificity"] < high
    assert scores["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(true, said))
    assert scores["unfamiliar"] == sum(answer["unfamiliar"] for answer in answers) / 35 > 0
    assert (result["new_classes"], result["left_out"]) == ({"<b>": 3}, {"unreadable": 1})

    page = (tmp_path / "evaluation.html").read_text(encoding="utf-8")
    assert f"{100 * ash['specificity']:.1f} ({100 * low:.0f}-{100 * high:.0f})" in page
    assert "&lt;b&gt; (3)" in page
    assert not any(text in page for text in ("<b>", "<i>", ".png", "ash0"))


def test_a_federations_test_cases_score_as_in_the_run(evaluate, command, classifier, tmp_path):
    for site in classifier.report["order"]:
        for case in held_out(classifier, site):
            (tmp_path / "tests" / site / case.label).mkdir(parents=True, exist_ok=True)
            shutil.copy(classifier.data / site / case.file, tmp_path / "tests" / site / case.label)
    result, last = evaluate(classifier.model, "tests"), classifier.report["stages"][-1]
    for key in ("n", "balanced_accuracy", "unfamiliar"):
        assert result["pooled"][key] == last["pooled"][key] == result["model"]["results"][key]
        assert result["sites"]["east"][key] == last["sites"]["east"][key]
    theirs = classifier.report["details"]["pooled"]["screening"]
    assert theirs["threshold"] is not None
    for key in ("threshold", "missed", "false_alarms"):
        assert result["pooled"]["screening"][key] == theirs[key]
    assert "the scores are inflated" in command("evaluate", classifier.model, "tests/east").out


def test_masks_are_read_as_the_federation_around_the_site_says(evaluate, segmenter, tmp_path):
    write_masked_site(tmp_path / "own/west", {"red": 7}, cases=10)
    assert evaluate(segmenter.model, "own/west")["new_classes"] == {"foreground": 8}
    (tmp_path / "own/federation.toml").write_text("structures.red = 7")
    red = evaluate(segmenter.model, "own/west")["pooled"]["structures"]["red"]
    assert (red["present"], red["absent"]) == (8, 2)
    assert red["dice"] > 0.3


def test_mistakes_are_refused_and_overwrite_nothing(command, classifier, tmp_path):
    write_volumes(tmp_path / "deep", 2010)
    (tmp_path / "empty").mkdir()
    for words, message in (
        (["deep"], "holds 3D volumes, and this model reads 2D images"),
        (["nowhere"], "is not a folder"),
        (["empty"], "empty"),
        (["deep", "--to", "deep/labels.csv"], "ends in .html"),
        (["deep", "--to", "deep/labels.csv/page.html"], "Cannot write"),
    ):
        result = command("evaluate", classifier.model, *words)
        assert (result.code, message in result.err) == (2, True), result.err
    assert not list(tmp_path.rglob("*.html"))


def test_only_an_earlier_evaluation_is_replaced(evaluate, command, classifier, tmp_path):
    page = tmp_path / "evaluation.html"
    write_site(tmp_path / "west", {"red": 2, "ash": 2})
    page.write_text("mine")
    result = command("evaluate", classifier.model, "west")
    assert (result.code, "exists already" in result.err, page.read_text()) == (2, True, "mine")
    page.unlink()
    assert evaluate(classifier.model, "west") == evaluate(classifier.model, "west")


def test_aliases_inside_a_site_are_refused_with_a_fix_that_works(
    evaluate, command, classifier, tmp_path
):
    (tmp_path / "own/west/rot").mkdir(parents=True)
    shutil.copy(classifier.data / "north/images/000.png", "own/west/rot")
    (tmp_path / "own/west/federation.toml").write_text('aliases.rot = "red"')
    result = command("evaluate", classifier.model, "own/west")
    assert (result.code, "Move that file to" in result.err) == (2, True)
    shutil.move("own/west/federation.toml", "own")
    assert evaluate(classifier.model, "own/west")["pooled"]["classes"]["red"]["n"] == 1
