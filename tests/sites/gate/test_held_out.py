"""Through whole runs: the test set stays put, is no training data, and what is removed is gone."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from fedsim.errors import InputError
from sites.client.site import Site
from tests.helpers import write_site, write_table


@pytest.fixture
def listed(command):
    def rows(*flags):
        result = command("split", "data", *flags)
        assert result.code == 0, result.err
        return list(csv.DictReader(io.StringIO(result.out)))

    return rows


@pytest.fixture
def run(simulate):
    return lambda settings=None: simulate("data", settings, method="simplecil", schedule="listed")


def sides(rows):
    return {row["patient_id"]: row["split"] for row in rows}


def test_nobody_moves_when_all_test_patients_of_a_small_site_are_erased(run, listed, tmp_path):
    rows = write_site(tmp_path / "data/north", {"red": 8, "green": 8})
    planned, first = listed(), run()
    assert listed("--run", first["run"]) == planned
    assert first["stages"][0]["pooled"]["n"] == [*sides(planned).values()].count("test")
    left = [row for row in rows if sides(planned)[row["patient_id"]] != "test"]
    left[0] |= {"label": "green"}
    write_table(tmp_path / "data/north/labels.csv", left)
    assert sides(listed("--run", run()["run"])).items() <= sides(planned).items()
    assert "test" in sides(listed("--cache", "empty")).values()
    assert listed("--run", first["run"]) == planned

    (memory,) = (tmp_path / "cache/splits").iterdir()
    memory.write_text(memory.read_text().replace("train", "test", 1))
    with pytest.raises(InputError) as refusal:
        run()
    assert "is damaged" in refusal.value.__notes__[0]


def test_filling_in_patient_ids_moves_no_image(run, listed, tmp_path):
    rows = write_site(tmp_path / "data/north", {"red": 20, "green": 20})
    write_table(tmp_path / "data/north/labels.csv", [row | {"patient_id": ""} for row in rows])
    before = [row["split"] for row in listed("--run", run()["run"])]
    write_table(tmp_path / "data/north/labels.csv", rows)
    assert [row["split"] for row in listed()] == before
    pairs = [row | {"patient_id": f"p{index // 2}"} for index, row in enumerate(rows)]
    write_table(tmp_path / "data/north/labels.csv", pairs)
    assert all(
        then == "test" for then, now in zip(before, listed(), strict=True) if now["split"] == "test"
    )


def test_an_erased_image_is_gone_though_another_has_taken_its_name(run, command, listed, tmp_path):
    for row in write_site(tmp_path / "raw", {"red": 12, "green": 12}):
        (tmp_path / "data/north" / row["label"]).mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / "raw" / row["file"], tmp_path / "data/north" / row["label"])
    write_site(tmp_path / "west", {"red": 8, "green": 8}, border=200)
    tested = [row["file"] for row in listed("--run", run()["run"]) if row["split"] == "test"]
    (erased := tmp_path / "data/north" / tested[0]).unlink()
    for path in sorted(erased.parent.iterdir()):
        if path > erased:
            erased = path.rename(erased) and path
    report = json.loads(command("join", "west", "--json").out)
    assert report["stages"][-1]["sites"]["north"]["n"] == len(tested) - 1


def test_a_newcomers_copies_are_found_although_an_older_run_kept_no_sketches(
    run, command, listed, tmp_path
):
    rows = write_site(tmp_path / "data/north", {"red": 20, "green": 20})
    before = listed("--run", run({"split.version": 1})["run"])
    next(tmp_path.glob("cache/runs/*/*/pictures.json")).unlink()
    others = write_site(tmp_path / "data/west", {"red": 20, "green": 20}, border=200)
    for row in rows[::2]:
        image = Image.open(tmp_path / "data/north" / row["file"])
        image.save(tmp_path / "data/west" / row["file"], "BMP")
    joined = json.loads(command("join", "west", "--json").out)["run"]
    west = {row["file"]: row["split"] for row in listed("--run", joined, "--site", "west")}
    assert len(west) < len(others)
    assert all(west.get(row["file"], row["split"]) == row["split"] for row in before[::2])


@pytest.mark.parametrize("given", [False, True])
def test_a_picture_saved_again_at_another_site_is_on_one_side(run, listed, tmp_path, given):
    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(0, 255, (8, 8, 3), np.uint8)) for _ in range(40)]
    for site, suffix in (("north", "png"), ("south", "jpg")):
        rows = [
            {"file": f"{n}.{suffix}", "label": "ab"[n % 2], "patient_id": f"{site}{n}"}
            | ({"split": rng.choice(["train", "train", "test"])} if given else {})
            for n in range(40)
        ]
        write_table(tmp_path / "data" / site / "labels.csv", rows)
        for row, image in zip(rows, images, strict=True):
            image.resize((64, 64)).save(tmp_path / "data" / site / row["file"])
    report = run()
    rows = listed("--run", report["run"])
    assert len({(row["file"].split(".")[0], row["split"]) for row in rows}) == 40
    left_out = sum(site["left_out"].get("copies", 0) for site in report["sites"].values())
    assert (len(rows) + left_out, left_out > 0) == (80, given)


@pytest.fixture
def member(run, listed, tmp_path):
    """A finished run of north, and north's rows by split. west waits outside."""
    rows = write_site(tmp_path / "data/north", {"red": 12, "green": 12})
    write_site(tmp_path / "west", {"red": 8, "green": 8}, border=200)
    known = sides(listed("--run", run({"save_case_scores": True})["run"]))
    return {
        side: [row for row in rows if known[row["patient_id"]] == side] for side in known.values()
    }


def test_a_join_leaves_out_an_erased_patient_and_follows_a_renamed_file(
    member, command, listed, tmp_path
):
    north, (erased, renamed, *tested) = tmp_path / "data/north", member["test"]
    (north / renamed["file"]).rename(north / "new.png")
    write_table(
        north / "labels.csv", [renamed | {"file": "new.png"}, *tested, *member["validation"]]
    )
    result = command("join", "west", "--json")
    assert "Left out: 1 of the cases at north" in result.err
    report = json.loads(result.out)
    assert report["stages"][-1]["sites"]["north"]["n"] == len(member["test"]) - 1
    assert report["sites"]["north"]["left_out"] == {"removed": 1}
    scores = (tmp_path / "cache/scores" / report["run"] / "north/stage-2.csv").read_text()
    assert ("new.png" in scores, erased["file"] in scores) == (True, False)
    assert erased["patient_id"] not in sides(listed("--run", report["run"]))


def test_an_unreadable_table_erases_nobody(member, command, tmp_path):
    (tmp_path / "data/north/labels.csv").write_bytes("file,label\né.png,é".encode("cp1252"))
    result = command("join", "west")
    assert (result.code, "UTF-8" in result.err) == (2, True)


def test_a_resumed_run_refuses_to_score_an_erased_patient(run, command, listed, tmp_path):
    rows = write_site(tmp_path / "data/north", {"red": 12, "green": 12})

    def stop(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Site, "evaluate", stop)
        with pytest.raises(KeyboardInterrupt):
            run()
    erased = next(row["file"] for row in listed() if row["split"] == "test")
    write_table(tmp_path / "data/north/labels.csv", [row for row in rows if row["file"] != erased])
    assert f"no longer lists {erased}" in command("run", "--resume").err
    write_table(tmp_path / "data/north/labels.csv", rows)
    assert command("run", "--resume").code == 0


def test_an_heir_trains_again_without_its_erased_patient(simulate, command, listed, tmp_path):
    write_site(tmp_path / "data/first", {"red": 8, "green": 8})
    rows = write_site(tmp_path / "data/heir", {"red": 12, "green": 12}, border=200)
    simulate("data", schedule="listed")
    trained = [row["file"] for row in listed("--site", "heir") if row["split"] == "train"]
    write_table(tmp_path / "data/heir/labels.csv", [r for r in rows if r["file"] not in trained])
    refused = command("withdraw", "first")
    assert (refused.code, "--no-retrain" in refused.err) == (2, True)
    write_table(tmp_path / "data/heir/labels.csv", [r for r in rows if r["file"] != trained[0]])
    report = json.loads(command("withdraw", "first", "--json").out)
    assert (report["change"]["trained"], report["change"]["traces"]) == (["heir"], {})
    assert trained[0] not in [row["file"] for row in listed("--run", report["run"])]


def test_a_run_under_the_older_rule_finds_its_split_without_a_cache(run, command, listed, tmp_path):
    write_site(tmp_path / "data/north", {"red": 12, "green": 12})
    write_site(tmp_path / "west", {"red": 8, "green": 8}, border=200)
    before = listed("--run", run({"split.version": 1, "image.version": 1})["run"])
    assert before != listed()
    shutil.rmtree(tmp_path / "cache")
    assert listed("--run", json.loads(command("join", "west", "--json").out)["run"]) == before


def test_a_list_is_asked_for_by_what_exists(member, command):
    for flags, message in (
        (["--site", "nort"], "Did you mean 'north'"),
        (["--run", "../runs"], "holds no list"),
        (["--data", "."], "for a site's kit"),
    ):
        result = command("split", "data", *flags)
        assert (result.code, message in result.err) == (2, True)


@pytest.mark.parametrize("hospitals", [("one", "one"), ("one", "two")])
def test_a_patient_at_two_sites_is_not_tested_at_one_and_learnt_at_the_other(
    run, listed, command, tmp_path, hospitals
):
    def write(site, people):
        rows = write_site(tmp_path / "data" / site, {"red": 10, "green": 10})
        for row, person in zip(rows, people, strict=True):
            row["patient_id"] = f"MRN{740_000 + 37 * person}"
        write_table(tmp_path / "data" / site / "labels.csv", rows)

    # Each site moves other patients to fill its own small classes.
    write("north", range(20))
    write("south", [*range(0, 20, 2), *range(1, 20, 2)])
    with pytest.raises(InputError) as refused:
        run()
    assert "the other learns from: MRN" in "".join(refused.value.__notes__)
    assert command("check", "data").code == 2

    (tmp_path / "data/federation.toml").write_text(
        'sites.north.hospital = "{}"\nsites.south.hospital = "{}"'.format(*hospitals)
    )
    rows = listed("--run", run()["run"])
    north, south = (sides(r for r in rows if r["site"] == name) for name in ("north", "south"))
    assert north == south
    assert "test" in north.values()
