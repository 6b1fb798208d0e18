"""Sites come back with new, corrected and deleted cases."""

import shutil

import pytest
import torch

import fedsim
from server.store import Workspace
from sites.client.site import Site
from tests.docs.pages import blocks
from tests.helpers import artefact, for_method, outcome, write_masked_federation, write_masked_site
from tests.server.runs.clinic import add, cases_of, edit, model_of, reported, rows_of, sides_of
from tests.server.runs.test_resume import stop_at_commit


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def update(command):
    return lambda *words: reported(command("update", "--json", "--device", "cpu", *words))


@pytest.fixture
def taught(monkeypatch):
    """By stage: the site, and the files that it trained on."""
    seen, train = {}, Site.train

    def spy(site, request, tensors):
        seen[request.stage] = site._spec.name, {case.file for case in site._training}
        return train(site, request, tensors)

    monkeypatch.setattr(Site, "train", spy)
    return seen


def test_a_return_teaches_the_new_cases_alone_after_the_old_images_are_gone(
    simulate, federation, workspace, cache, update, command, taught
):
    parent = simulate(federation)
    before, north = outcome(parent, workspace), federation / "north"
    old = [case for case in cases_of(cache, parent["run"], "north") if case.split == "train"]
    for case in old:
        (north / case.file).unlink()
    edit(north, lambda row: None if row["file"] in {c.file for c in old[:5]} else row)
    shutil.rmtree(cache / "features")
    new = {row["file"] for row in add(north, {"red": 10, "blue": 10, "ash": 1})}
    taught.clear()
    child = update()
    now = {c.file: c for c in cases_of(cache, child["run"], "north") if c.split == "train"}
    learnt = {file for file in new & now.keys() if now[file].label != "ash"}
    assert taught == {4: ("north", learnt)}
    assert (child["parent"], child["turns"]) == (parent["run"], [*parent["order"], "north"])
    news = {"new": 21, "changed": 0, "gone": len(old), "waiting": len(new & now.keys() - learnt)}
    assert child["change"]["news"] == {"north": news}
    assert child["stages"][-1]["cases"] == len(learnt)
    assert [each["run"] for each in child["lineage"]] == [parent["run"], child["run"]]
    tested = [stage["sites"]["north"]["n"] for stage in child["stages"]]
    assert tested == 4 * [child["sites"]["north"]["splits"]["test"]]
    assert tested[0] > parent["sites"]["north"]["splits"]["test"]
    assert outcome(reported(command("report", parent["run"], "--json")), workspace) == before
    assert f"north: 21 new, 0 changed and {len(old)} gone" in command("report").out

    assert command("export", child["run"], "--to", "model").code == 0
    answers = fedsim.load_model("model", device="cpu").predict([north / f for f in sorted(learnt)])
    assert [row["label"] for row in answers] == [now[file].label for file in sorted(learnt)]
    add(federation / "west", {"red": 10, "green": 10}, border=60)
    assert reported(command("join", "west", child["run"], "--json"))["turns"][-2:] == [
        "north",
        "west",
    ]


def test_without_news_no_run_is_made(simulate, federation, workspace, command):
    parent = simulate(federation, method="simplecil")
    (federation / "north/images/000.png").rename(federation / "north/images/moved.png")
    edit(federation / "north", lambda row: row | {"file": row["file"].replace("000", "moved")})
    result = command("update", "--json")
    assert "Nothing has changed" in result.err
    assert [reported(result)["run"]] == Workspace(workspace).run_ids() == [parent["run"]]


def test_a_patient_keeps_their_side_whatever_the_table_or_the_cache_says(
    simulate, federation, cache, update
):
    parent, north = simulate(federation, method="simplecil"), federation / "north"
    sides = sides_of(cache, parent["run"], "north")
    shutil.rmtree(cache / "splits")
    tested = next(who for who, side in sides.items() if side == "test")
    edit(north, lambda row: None if row["patient_id"] == tested else row)
    update()
    add(north, {"red": 12}, patient="red{index}")
    add(north, {"green": 10}, patient="green{index}")
    edit(north, lambda row: row | {"split": "train"})
    now = cases_of(cache, update()["run"], "north")
    assert len(now) == 2 * len(sides) - 1
    assert all(case.split == sides[case.patient_id] for case in now)


def test_an_id_that_joins_a_test_case_to_a_training_patient_takes_it_out_for_good(
    simulate, federation, cache, update
):
    parent, north = simulate(federation, method="simplecil"), federation / "north"
    by_side = {case.split: case for case in cases_of(cache, parent["run"], "north")}
    joined = {"patient_id": by_side["train"].patient_id}
    edit(north, lambda row: row | joined if row["file"] == by_side["test"].file else row)
    for year in ("2023", "2024"):
        add(north, {"red": 5}, year)
        assert by_side["test"].file not in {
            c.file for c in cases_of(cache, update()["run"], "north")
        }


@pytest.mark.parametrize("method", ["simplecil", pytest.param("routed", marks=pytest.mark.slow)])
def test_sums_after_new_and_corrected_cases_are_those_of_a_run_that_had_them_at_once(
    simulate, federation, workspace, cache, update, method
):
    """Sums of frozen features do not depend on training."""
    settings = {"method": method} | ({"head.adapted": False} if method == "routed" else {})
    parent, east = simulate(federation, settings), federation / "east"
    wrong = next(c for c in cases_of(cache, parent["run"], "east") if c.split == "train")
    add(federation / "north", {"red": 10, "green": 10})
    add(east, {"green": 10, "blue": 10}, border=128)
    update("--margin", "100")
    edit(east, lambda row: row | {"label": "blue"} if row["file"] == wrong.file else row)
    child = update("--margin", "100")
    assert (wrong.label, child["change"]["news"]["east"]["changed"]) == ("green", 1)
    once = simulate(federation, settings)
    assert child["classes"] == once["classes"]
    ours, theirs = (artefact(workspace, run["run"]) for run in (child, once))
    summed = {"prototypes", "router.familiar.means", "router.domains.weight"} & ours.keys()
    assert summed
    for name in summed:
        torch.testing.assert_close(ours[name], theirs[name], rtol=1e-3, atol=1e-3, msg=name)


def test_a_changed_scanner_gets_an_adapter_of_its_own_and_the_same_one_does_not(
    simulate, federation, workspace, update, command
):
    simulate(federation)
    add(federation / "north", {"red": 12, "green": 10})
    add(federation / "east", {"green": 12, "blue": 10}, border=200)
    child = update("--margin", "100")
    assert child["stages"][-1]["training"]["adapters"] == {"north": 1, "east": 2, "central": 1}
    assert [stage["scored"] for stage in child["stages"]] == [True, True, True, False, True]
    assert artefact(workspace, child["run"])["owners"].tolist() == [0, 1, 2, 1]
    assert child["stages"][-1]["sites"]["east"]["router_accuracy"] > 0.7
    assert command("export", "--to", "model").code == 0
    (row,) = fedsim.load_model("model", device="cpu").predict(federation / "east/images/000.png")
    assert row["label"] == "green"
    assert command("audit", "--data", federation).code == 0
    add(later := federation.with_name("later"), {"green": 15, "blue": 15}, "2024-02-03", border=200)
    (month,) = reported(command("monitor", "model", later, "--json"))["periods"]
    assert (month["looks"]["verdict"], month["looks"]["like"]) == ("familiar", "east")


def test_only_the_named_site_is_updated(simulate, federation, update, command):
    simulate(federation, method="simplecil")
    add(federation / "north", {"red": 10})
    add(federation / "east", {"blue": 10}, border=128)
    edit(federation / "east", lambda row: row | {"label": "blue"} if "000" in row["file"] else row)
    assert "no site 'nort'" in command("update", "--site", "nort").err
    assert update("--site", "north")["change"]["trained"] == ["north"]
    assert update()["change"]["trained"] == ["east"]


def test_a_new_class_must_be_declared_and_a_bad_file_stops_it(
    simulate, federation, workspace, command, update
):
    parent = simulate(federation, {"positive": ["red"]}, method="simplecil")
    add(federation / "north", {"ash": 10})
    (federation / "north/images/2023-ash-0.png").write_bytes(b"no picture")
    for words, cause in ([], "2023-ash-0.png"), (["--set", "skip_bad_files=true"], "ash"):
        result = command("update", *words)
        assert (result.code, cause in result.err) == (2, True)
        assert Workspace(workspace).run_ids() == [parent["run"]]
    child = update("--set", "skip_bad_files=true", "--set", "negative=ash")
    assert child["classes"] == [*parent["classes"], "ash"]


def test_an_update_that_does_harm_is_said_to_and_is_not_offered(
    simulate, tmp_path, workspace, command, update, caplog
):
    site = tmp_path / "one" / "north"
    add(site, {"red": 30, "green": 30}, "2020")
    parent = simulate(site.parent, {"split.validation": 0.3}, method="simplecil")
    swapped = {"red": "green", "green": "red"}
    bad = {row["file"] for row in add(site, {"red": 60, "green": 60})}

    def swap(row):
        return row | {"label": swapped[row["label"]]} if row["file"] in bad else row

    edit(site, swap)
    child = update()
    review = child["change"]["review"]
    assert (child["worse"], review["worse"]) == (True, ["north"])
    assert (review["sites"]["north"]["before"], review["sites"]["north"]["after"]) == (1, 0)
    assert "WORSE" in command("report").out
    assert parent["run"] in command("export", "--to", "default").out
    assert child["run"] in command("export", child["run"], "--to", "named").out
    edit(site, swap)
    mended = update()
    assert (mended["parent"], mended["worse"]) == (parent["run"], False)
    assert Workspace(workspace).offered() == mended["run"]
    assert "--margin" in command("update", "--margin", "nan").err
    assert "did nothing" in command("update", "--set", "positive=red").err
    for run in mended, parent:
        Workspace(workspace).delete(run["run"])
    assert child["run"] in command("export", "--to", "last").out
    assert f"made run {child['run']} worse" in caplog.text


@pytest.mark.slow
def test_an_update_resumes_from_any_step_to_the_same_result(
    simulate, federation, workspace, command, update
):
    parent = simulate(federation, {"train.epochs": 2})["run"]
    add(federation / "north", {"red": 10, "blue": 10})
    add(federation / "east", {"green": 10, "blue": 10}, border=128)
    whole, words, stops = update(), ["update", parent], 0
    while True:
        with pytest.MonkeyPatch.context() as patch:
            stop_at_commit(patch, 1, after=True)
            if (result := command(*words, "--json", "--device", "cpu")).code != 130:
                break
        assert command("report").code == 0
        words, stops = ["run", "--resume"], stops + 1
    resumed = reported(result)
    assert stops > 8
    assert model_of(workspace, resumed) == model_of(workspace, whole)
    assert (resumed["details"], resumed["change"]) == (whole["details"], whole["change"])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dk-ddil", "dcrm-vit", "finetune", "ranpac", "local"])
def test_every_method_learns_a_class_that_a_return_brings(simulate, federation, update, method):
    parent = simulate(federation, {"train.learning_rate": 0.05}, method=method)
    add(federation / "north", {"red": 15, "ash": 15})
    child = update()
    assert child["classes"] == [*parent["classes"], "ash"]
    assert child["details"]["sites"]["north"]["confusion"]["ash"].get("ash")
    for old, new in zip(parent["stages"], child["stages"], strict=False):
        assert new["sites"]["east"] == old["sites"]["east"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["routed", "local"])
def test_masks_come_back_too(simulate, tmp_path, update, method):
    data = write_masked_federation(tmp_path / "masks")
    parent = simulate(data, {"split.validation": 0.4}, task="segmentation", method=method)
    write_masked_site(data / "north" / "later", {"red": 255, "green": 2}, "2023")
    later = [
        row | {key: f"later/{row[key]}" for key in ("file", "mask")}
        for row in rows_of(data / "north/later")
    ]
    (data / "north/later/labels.csv").unlink()
    table = data / "north/labels.csv"
    table.write_text(table.read_text() + "".join(",".join(r.values()) + "\n" for r in later))
    child = update()
    assert child["change"]["news"]["north"]["new"] == 20
    assert "green" not in parent["stages"][-1]["sites"]["north"]["structures"]
    assert "green" in child["stages"][-1]["sites"]["north"]["structures"]
    assert child["change"]["review"]["sites"]["north"]["metric"] == "dice"


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ewc", "aper", "ease", "dgr", "tip-adapter"])
def test_a_baseline_takes_a_correction_and_a_new_class_and_can_be_audited(
    simulate, federation, cache, update, command, method
):
    parent = simulate(federation, for_method({"train.learning_rate": 0.02}, method), method=method)
    wrong = next(c for c in cases_of(cache, parent["run"], "north") if c.split == "train")
    edit(federation / "north", lambda r: r | {"label": "green"} if r["file"] == wrong.file else r)
    add(federation / "east", dict.fromkeys(["red", "green", "blue", "ash"], 15), border=128)
    child = update("--margin", "100")
    assert child["turns"] == [*parent["order"], "north", "east"]
    assert child["details"]["sites"]["east"]["confusion"]["ash"].get("ash")
    assert command("audit", "--data", federation).code == 0


def test_a_joint_run_has_no_turn_to_add(simulate, federation, command):
    simulate(federation, {"train.epochs": 1}, method="fedavg")
    result = command("update")
    assert (result.code, "Start a new run" in result.err) == (2, True)


@pytest.mark.slow
def test_a_withdrawal_redoes_turns_with_the_labels_as_they_are_corrected(
    simulate, federation, cache, update, command
):
    parent, east = simulate(federation, {"train.epochs": 1}), federation / "east"
    wrong = next(c for c in cases_of(cache, parent["run"], "east") if c.split == "train")
    edit(east, lambda row: row | {"label": "blue"} if row["file"] == wrong.file else row)
    update("--margin", "100")
    assert reported(command("withdraw", "north", "--json"))["turns"] == ["east", "central", "east"]


def test_a_method_whose_batches_do_not_add_up_teaches_all_that_is_left_in_their_place(
    federation, workspace, cache, update, tmp_path, taught, tiny
):
    (tmp_path / "ridge.py").write_text(blocks("docs/own-method.md")[0].text)
    settings = {key: value for key, value in tiny.items() if key != "train.epochs"}

    def run():
        return fedsim.simulate(federation, method="ridge.py:Ridge", settings=settings, device="cpu")

    run()
    add(federation / "north", {"red": 10, "blue": 10})
    child = update()
    north = {case.file for case in cases_of(cache, child["run"], "north") if case.split == "train"}
    assert taught[4] == ("north", north)
    once = run()
    ours, theirs = (artefact(workspace, each["run"])["weights"] for each in (child, once))
    order = [once["classes"].index(name) for name in child["classes"]]
    torch.testing.assert_close(ours, theirs[:, order], rtol=1e-2, atol=1e-3)
