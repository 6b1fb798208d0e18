import json
import re
import shutil
import socket
import tempfile

import pytest
from PIL import Image
from sklearn.metrics import balanced_accuracy_score, recall_score

import fedsim
from sites.inference.evaluate.verdict import tables
from tests.helpers import write_masked_site, write_site, write_table
from tests.server.reporting.test_export import held_out, manifest_of
from tests.server.runs.test_volumes import write_volumes


@pytest.fixture
def evaluate(command):
    def run(*arguments):
        result = command("evaluate", *arguments, "--json")
        assert result.code == 0, result.err
        return json.loads(result.out)

    return run


@pytest.mark.skipif("os.name == 'nt'", reason="no folder can be named <i>west there")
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


def test_a_federations_test_cases_score_as_in_the_run(evaluate, classifier, tmp_path):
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
    assert result["comparison"]["difference"] == 0


def test_each_site_is_shown_with_the_score_that_the_run_leads_with(evaluate, classifier, tmp_path):
    write_site(tmp_path / "two" / "mixed", {"red": 6, "blue": 6, "ash": 2, "slate": 2}, border=9)
    write_site(tmp_path / "two" / "small", {"red": 6, "blue": 2}, border=70)
    result = evaluate(classifier.model, "two")
    (table,) = (each for each in tables(result) if each.title.startswith("Each of your sites"))
    shown, mixed = {row[0]: row[2] for row in table.rows}, result["sites"]["mixed"]
    assert mixed["site_mean_balanced"] != mixed["balanced_accuracy"]
    assert shown["mixed"].startswith(f"{100 * mixed['site_mean_balanced']:.1f}")
    assert shown["small"] == "-"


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
    (tmp_path / "torn" / write_site(tmp_path / "torn", {"red": 2})[0]["file"]).write_text("no")
    for words, message in (
        (["deep"], "holds 3D volumes, and this model reads 2D images"),
        (["nowhere"], "is not a folder"),
        (["empty"], "empty"),
        (["torn"], "give --skip-bad-files"),
        (["deep", "--cache", "nowhere"], "is not a folder"),
        (["deep", "--to", "deep/labels.csv"], "ends in .html"),
        (["deep", "--to", "deep/labels.csv/page.html"], "Cannot write"),
    ):
        result = command("evaluate", classifier.model, *words)
        assert (result.code, message in result.err) == (2, True), result.err
    assert not list(tmp_path.rglob("*.html"))


def test_no_file_is_lost_to_the_page(evaluate, command, classifier, tmp_path):
    page = tmp_path / "evaluation.html"
    write_site(tmp_path / "west", {"red": 2, "ash": 2})
    page.write_text("mine")
    result = command("evaluate", classifier.model, "west")
    assert (result.code, "exists already" in result.err, page.read_text()) == (2, True, "mine")
    page.unlink()
    assert evaluate(classifier.model, "west") == evaluate(classifier.model, "west")
    assert list(tmp_path.glob("*.html")) == [page]
    write_site(tmp_path / "south", {"red": 2, "ash": 2})
    assert "kept as evaluation-1.html" in command("evaluate", classifier.model, "south").err
    assert "does at south" in page.read_text()
    assert "does at west" in (tmp_path / "evaluation-1.html").read_text()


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


@pytest.mark.parametrize(
    ("homes", "sizes"),
    [
        (["red/blue", "red/red", "west/blue"], {"red": 4, "west": 2}),
        (["red/test/blue", "west/blue"], {"red": 2, "west": 2}),
        (["red/red", "blue/blue"], {"own": 4}),
        (["red/test", "blue/test"], {"own": 4}),
        (["test/red", "test/blue"], {"own": 4}),
    ],
)
def test_a_folder_with_a_class_name_is_a_site_if_it_holds_other_classes(
    evaluate, classifier, tmp_path, homes, sizes
):
    rows = write_site(tmp_path / "drawn", {"red": 2 * len(homes)})
    for row, home in zip(rows, homes * 2, strict=True):
        (tmp_path / "own" / home).mkdir(parents=True, exist_ok=True)
        shutil.move(tmp_path / "drawn" / row["file"], tmp_path / "own" / home)
    sites = evaluate(classifier.model, "own")["sites"]
    assert {name: site["n"] for name, site in sites.items()} == sizes


@pytest.mark.parametrize("described", [False, True])
def test_a_site_with_a_table_may_be_named_like_a_class(evaluate, classifier, tmp_path, described):
    write_site(tmp_path / "own/red", {"red": 3, "blue": 2})
    write_site(tmp_path / "own/west", {"blue": 4}, border=60)
    if described:
        (tmp_path / "own/federation.toml").write_text('name = "ours"')
    sites = evaluate(classifier.model, "own")["sites"]
    assert {name: site["n"] for name, site in sites.items()} == {"red": 5, "west": 4}


def relabel(site, rows, names):
    write_table(
        site / "labels.csv", [r | {"label": names.get(r["label"], r["label"])} for r in rows]
    )


def test_a_cancer_under_another_name_never_counts_as_healthy(
    evaluate, command, classifier, tmp_path
):
    site = tmp_path / "own/west"
    rows = write_site(site, {"red": 6, "ash": 8, "slate": 8, "blue": 4})
    truth = evaluate(classifier.model, site)["pooled"]["screening"]
    assert (truth["positive"], truth["negative"]) == (14, 12)
    relabel(site, rows, {"ash": "Carcinoma", "blue": "cyst"})
    for words, message in (
        ([], "does not know carcinoma, cyst at west"),
        (["--positive", "carcinoma"], "does not know cyst at west"),
        (["--positive", "carcinome"], "Did you mean 'carcinoma'"),
        (["--negative", "red"], "'red' counts as positive already"),
        (["--positive", "cyst", "--negative", "cyst"], "'cyst' counts as positive already"),
    ):
        result = command("evaluate", classifier.model, site, *words)
        assert (result.code, message in result.err) == (2, True), result.err
    declared = evaluate(classifier.model, site, "--positive", "Carcinoma", "--negative", "cyst")
    (tmp_path / "own/federation.toml").write_text('[aliases]\ncarcinoma = "ash"\ncyst = "blue"')
    assert declared["pooled"]["screening"] == truth
    assert evaluate(classifier.model, site)["pooled"]["screening"] == truth


def test_codes_are_refused_against_a_model_of_names(command, classifier, tmp_path):
    rows = write_site(tmp_path / "west", {"red": 3, "ash": 3, "slate": 3})
    relabel(tmp_path / "west", rows, {"red": "2", "ash": "1", "slate": "0"})
    declared = ["--positive", "2", "--positive", "1", "--negative", "0"]
    for words in ([], declared):
        result = command("evaluate", classifier.model, "west", *words)
        assert (result.code, "has the codes 0, 1, 2" in result.err) == (2, True)


def test_scores_are_compared_over_the_same_classes(evaluate, classifier, tmp_path):
    rows = write_site(tmp_path / "west", {"red": 12, "blue": 12, "moss": 12})
    write_table(tmp_path / "west/labels.csv", [row | {"patient_id": ""} for row in rows])
    result = evaluate(classifier.model, "west", "--negative", "moss")
    change, sides = result["comparison"], (result["model"]["results"], result["pooled"])
    means = [sum(side["classes"][c]["sensitivity"] for c in ("blue", "red")) / 2 for side in sides]
    assert (change["classes"], [change["before"], change["after"]]) == (["blue", "red"], means)
    assert change["after"] > result["pooled"]["balanced_accuracy"]
    assert change["interval"][0] < change["difference"] < change["interval"][1]
    page = (tmp_path / "evaluation.html").read_text(encoding="utf-8")
    assert f"it is {means[1]:.1%} here and {means[0]:.1%} at" in page
    assert "split by image" in page
    assert not re.search(r"\d patients|Patients with|overlap", page)


def test_training_images_are_known_under_any_name_and_format(evaluate, classifier, tmp_path):
    cases = manifest_of(classifier, "east").cases
    for number, case in enumerate(cases[1:]):
        (tmp_path / "new" / case.label).mkdir(parents=True, exist_ok=True)
        with Image.open(classifier.data / "east" / case.file) as picture:
            suffix = ("bmp", "jpg")[number % 2]
            picture.save(tmp_path / "new" / case.label / f"{number}.{suffix}", quality=95)
    result = evaluate(classifier.model, "new", "--cache", classifier.cache)
    tested = sum(case.split == "test" for case in cases[1:])
    assert (result["pooled"]["n"], result["unchecked"]) == (tested, [])
    assert result["left_out"] == {"trained or tuned on": len(cases) - 1 - tested}
    assert "cannot recognise every" not in (tmp_path / "evaluation.html").read_text()
    assert evaluate(classifier.model, "new")["unchecked"] == ["north", "east"]
    assert "cannot recognise every" in (tmp_path / "evaluation.html").read_text()


def test_a_whole_site_is_known_without_the_cache(evaluate, command, classifier, tmp_path):
    site = shutil.copytree(classifier.data / "east", tmp_path / "renamed")
    result, theirs = evaluate(classifier.model, site), classifier.report["stages"][-1]["sites"]
    for key in ("n", "balanced_accuracy"):
        assert result["pooled"][key] == theirs["east"][key]
    assert result["unchecked"] == ["north"]
    cases = manifest_of(classifier, "east").cases
    write_table(site / "labels.csv", [{"file": case.file, "label": case.label} for case in cases])
    refused = command("evaluate", classifier.model, site)
    assert (refused.code, "cannot be worked out here" in refused.err) == (2, True)


def test_only_training_images_are_refused(command, classifier, tmp_path):
    for case in manifest_of(classifier, "east").select("validation"):
        (tmp_path / "new" / case.label).mkdir(parents=True, exist_ok=True)
        shutil.copy(classifier.data / "east" / case.file, tmp_path / "new" / case.label)
    result = command("evaluate", classifier.model, "new", "--cache", classifier.cache)
    assert (result.code, "trained or tuned on every case" in result.err) == (2, True)


def test_new_images_are_scored_whatever_their_folder_is_called(evaluate, classifier, tmp_path):
    rows = write_site(tmp_path / "fresh", {"red": 10, "ash": 10})
    result = evaluate(classifier.model, shutil.move("fresh", "north"), "--cache", classifier.cache)
    assert result["pooled"]["n"] == len(rows)
