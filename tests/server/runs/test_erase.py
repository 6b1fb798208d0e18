"""A patient is erased from the cache and from the model."""

import shutil

import pytest

from fedsim.fingerprints import file_fingerprint
from server.store import Workspace
from server.transport.messenger import Messenger
from sites.client.site import Site
from tests.helpers import write_federation, write_masked_federation
from tests.server.runs.clinic import add, cases_of, edit, model_of, reported, sides_of
from tests.server.runs.test_resume import stop_at_commit

QUICK = {"train.epochs": 2}


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def erase(command):
    def run(site, patient, *words):
        return command("erase", *words, "--site", site, "--patient", patient, "--json")

    return run


def one_of(cache, report, site, split):
    return next(case for case in cases_of(cache, report["run"], site) if case.split == split)


def scores(report):
    return [stage["sites"] for stage in report["stages"]]


def holding(folder, *needles):
    files = (file for file in folder.rglob("*") if file.is_file())
    return [file for file in files if any(needle in file.read_bytes() for needle in needles)]


@pytest.mark.parametrize(
    ("method", "split", "again"),
    [
        ("routed", "train", {2, 3}),
        ("routed", "test", set()),
        pytest.param("routed", "validation", {2, 3}, marks=pytest.mark.slow),
        pytest.param("local", "train", {2}, marks=pytest.mark.slow),
        pytest.param("fedavg", "train", {1}, marks=pytest.mark.slow),
    ],
)
def test_the_result_is_that_of_a_run_that_never_had_the_patient(
    simulate, federation, workspace, cache, erase, monkeypatch, method, split, again
):
    parent = simulate(federation, QUICK, method=method)
    case, sides = one_of(cache, parent, "east", split), sides_of(cache, parent["run"], "east")
    stages, train = set(), Site.train
    with monkeypatch.context() as patch:
        patch.setattr(Site, "train", lambda s, r, t: stages.add(r.stage) or train(s, r, t))
        child = reported(erase("east", case.patient_id))
    assert stages == again
    del sides[case.patient_id]
    assert sides_of(cache, child["run"], "east") == sides

    edit(federation / "east", lambda row: None if row["file"] == case.file else row)
    shutil.rmtree(cache / "splits" / "erased")
    never = simulate(federation, QUICK, method=method)
    assert model_of(workspace, child) == model_of(workspace, never)
    assert split != "train" or model_of(workspace, child) != model_of(workspace, parent)
    assert scores(child) == scores(never)


def test_nothing_of_the_patient_stays_in_the_cache_or_reaches_the_server(
    simulate, federation, workspace, cache, erase, command, monkeypatch, tmp_path
):
    who = "Zebedee-77"
    (row,) = add(federation / "east", {"blue": 1}, border=128, patient=who, split="test")
    digest = file_fingerprint(federation / "east" / row["file"])
    needles = who.encode(), row["file"].encode(), digest.encode(), bytes.fromhex(digest)
    parent = simulate(federation, {"save_case_scores": True}, method="simplecil")
    other = simulate(federation, method="simplecil", seed=1)
    command("export", parent["run"], "--to", "handed-on")
    before = {file.relative_to(cache).parts[0] for file in holding(cache, *needles)}
    assert before == {"features", "runs", "scores"}

    asked, ask = [], Messenger.ask
    monkeypatch.setattr(Messenger, "ask", lambda *a: asked.append(repr((a[2], r := ask(*a)))) or r)
    result = erase("east", "zebedee 77", parent["run"])
    child = reported(result)
    assert holding(cache, *needles) == holding(workspace, *needles) == []
    assert asked
    assert not any("ebedee" in message for message in asked)
    named = [run for run in Workspace(workspace).run_ids() if f"delete {run}" in result.err]
    assert named == [parent["run"], other["run"]]
    assert str(tmp_path / "handed-on") in result.err
    assert f"still lists {row['file']}" in result.err
    saved = (cache / "scores" / parent["run"] / "east" / "stage-3.csv").read_text().splitlines()
    assert len(saved) == 1 + child["sites"]["east"]["splits"]["test"]

    assert "Nothing has changed" in command("update").err
    assert who not in sides_of(cache, simulate(federation, method="simplecil")["run"], "east")
    assert reported(erase("east", who, child["run"]))["run"] == child["run"]
    assert holding(cache, *needles) == []


def test_an_unknown_patient_and_another_federations_are_left_alone(
    simulate, federation, tmp_path, cache, erase
):
    add(tmp_path / "other" / "east", {"green": 10, "blue": 10}, patient="{label}{index}")
    theirs = simulate(tmp_path / "other", method="simplecil")
    simulate(federation, method="simplecil")
    result = erase("east", "nobody-1")
    assert (result.code, "nothing was erased" in result.err) == (2, True)
    assert "green1" not in sides_of(cache, reported(erase("east", "green1"))["run"], "east")
    assert "green1" in sides_of(cache, theirs["run"], "east")


def test_a_run_made_of_an_older_one_does_not_carry_the_patient_on(
    simulate, federation, workspace, cache, erase, command
):
    (federation / "central").rename("central")
    parent = simulate(federation, QUICK)
    clean = reported(erase("east", one_of(cache, parent, "east", "train").patient_id))
    ours, theirs = (
        reported(command("join", "central", run["run"], "--json")) for run in (parent, clean)
    )
    assert ours["change"]["erased"] == ["east"]
    assert model_of(workspace, ours) == model_of(workspace, theirs)


@pytest.mark.slow
def test_a_patient_of_a_later_batch_costs_only_the_turns_from_theirs_on(
    simulate, tmp_path, workspace, cache, erase, command
):
    """Their class falls under the floor in that batch, and so the turn itself goes."""

    def history(name, without=None):
        data = write_federation(tmp_path / name)
        simulate(data, QUICK)
        for year, site, label, count in ("2023", "north", "red", 3), ("2024", "east", "blue", 9):
            add(
                data / site,
                {label: count},
                year,
                128 * (site == "east"),
                split="train" * (count < 9),
            )
            edit(data / site, lambda row: None if row["patient_id"] == without else row)
            report = reported(command("update", "--json", "--margin", "100"))
        return report

    never = history("never", "red2023n0")
    for run in Workspace(workspace).run_ids():
        shutil.rmtree(cache / "runs" / run)
    parent = history("had")
    child = reported(erase("north", "red2023n0"))
    assert (parent["turns"][3:], child["turns"][3:]) == (["north", "east"], ["east"])
    assert child["change"]["trained"] == ["east"]
    assert model_of(workspace, child) == model_of(workspace, never)


@pytest.mark.slow
def test_a_patient_whose_images_were_deleted_long_ago_is_erased_too(
    simulate, federation, workspace, cache, erase, command
):
    parent, east = simulate(federation, QUICK), federation / "east"
    case = one_of(cache, parent, "east", "validation")
    edit(east, lambda row: None if row["file"] == case.file else row)
    (east / case.file).unlink()
    assert reported(command("update", "--json"))["change"]["trained"] == []
    child = reported(erase("east", case.patient_id))
    assert model_of(workspace, child) == model_of(workspace, simulate(federation, QUICK))


@pytest.mark.slow
def test_a_patients_masks_go_too(simulate, tmp_path, workspace, cache, erase):
    data = write_masked_federation(tmp_path / "masks")
    edit(data / "east", lambda row: row | {"patient_id": f"P{row['file']}"})
    parent = simulate(data, {"train.epochs": 1}, task="segmentation")
    case = one_of(cache, parent, "east", "train")

    def rows():
        from safetensors.torch import load_file

        return sum(len(load_file(file)["keys"]) for file in cache.glob("features/*/*.shard"))

    before = rows()
    child = reported(erase("east", case.patient_id))
    assert rows() == before - 2
    assert model_of(workspace, child) == model_of(
        workspace, simulate(data, {"train.epochs": 1}, task="segmentation")
    )


@pytest.mark.slow
def test_cases_that_an_erasure_leaves_waiting_get_the_turn_that_they_would_have_had(
    simulate, tmp_path, workspace, erase
):
    data, yearly = tmp_path / "years", QUICK | {"schedule.period": "year"}
    for name, years in ("north", ("2019", "2023")), ("east", ("2020", "2021", "2022")):
        for year in years:
            add(data / name, {"red": 8, "green": 8}, year, 128 * (name == "east"))
    for year, count in ("2020", 3), ("2021", 1):
        add(data / "north", {"blue": count}, year, split="train")
    parent = simulate(data, yearly)
    child = reported(erase("north", "blue2020n0"))
    never = simulate(data, yearly)
    turns = [[(s["site"], s["period"]) for s in run["stages"]] for run in (parent, child, never)]
    assert (("north", "2020") in turns[0], ("north", "2021") in turns[1]) == (True, True)
    assert turns[1] == turns[2]
    assert model_of(workspace, child) == model_of(workspace, never)


def test_an_unfinished_run_redoes_the_patients_part_when_it_is_resumed(
    simulate, federation, workspace, cache, erase, command
):
    with pytest.MonkeyPatch.context() as patch:
        stop_at_commit(patch, 7, after=True)
        with pytest.raises(KeyboardInterrupt):
            simulate(federation, QUICK)
    stopped = {"run": Workspace(workspace).find(None)}
    assert (
        "is unfinished" in erase("north", one_of(cache, stopped, "north", "train").patient_id).err
    )
    resumed = reported(command("run", "--resume", "--json"))
    assert model_of(workspace, resumed) == model_of(workspace, simulate(federation, QUICK))


def test_the_default_cache_is_erased_too_when_the_run_had_another(
    simulate, federation, tmp_path, cache, erase
):
    usual = simulate(federation, method="simplecil")
    simulate(federation, method="simplecil", cache=tmp_path / "other")
    case = one_of(cache, usual, "east", "train")
    digest = file_fingerprint(federation / "east" / case.file).encode()
    assert holding(cache, digest)
    result = erase("east", case.patient_id)
    assert holding(cache, digest) == holding(tmp_path / "other", digest) == []
    assert f"delete {usual['run']}" in result.err
    assert "Warning" not in result.err


def test_an_export_says_if_its_model_has_learnt_from_an_erased_patient(
    simulate, federation, cache, erase, command
):
    parent = simulate(federation, method="simplecil")
    reported(erase("north", one_of(cache, parent, "north", "test").patient_id))
    reported(erase("east", one_of(cache, parent, "east", "train").patient_id))
    assert "erased at east. " in command("export", parent["run"], "--to", "old").err
    assert "erased" not in command("export", "--to", "new").err
