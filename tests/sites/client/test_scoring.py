"""What a site counts, and what it leaves out because it cannot know."""

import numpy as np
from PIL import Image

from tests.helpers import write_masked_site, write_site, write_table
from tests.server.runs.test_segmentation import MASKS

QUICK = {"train.epochs": 1}


def test_a_class_that_the_model_lacks_is_negative_only_if_it_is_called_so(simulate, tmp_path):
    rows = write_site(tmp_path / "data" / "only", {"red": 9, "green": 9, "ash": 2})
    for index, row in enumerate(rows):
        row["split"] = ("train", "validation", "test")[index % 3 if index < 18 else 2]
    write_table(tmp_path / "data" / "only" / "labels.csv", rows)
    for negative, counted in (([], 3), (["ash"], 5)):
        report = simulate(tmp_path / "data", QUICK | {"positive": "red", "negative": negative})
        screening = report["details"]["pooled"]["screening"]
        assert (screening["positive"], screening["negative"]) == (3, counted)


def test_a_site_is_scored_on_the_structures_that_it_outlines_even_if_withheld(simulate, tmp_path):
    """`b` has green in one test case alone. `c` lacks red, and has no structure in its test."""
    data = tmp_path / "data"
    own = {"a": {"red": 1, "green": 2}, "b": {"red": 1, "green": 2}, "c": {"blue": 3}}
    for year, (name, structures) in enumerate(own.items(), start=2015):
        write_masked_site(data / name, structures, cases=7)
        tested = (0, 5) if name == "c" else (5, 6)
        rows = [{"file": f"{i}.png", "mask": f"{i}_mask.png", "acquired": year} for i in range(7)]
        splits = [{"split": "test" if i in tested else "train"} for i in range(7)]
        write_table(data / name / "labels.csv", list(map(dict.__or__, rows, splits)))
    for path in data.glob("b/[1-4]_mask.png"):
        Image.fromarray(np.uint8(np.asarray(Image.open(path)) == 1)).save(path)
    (data / "federation.toml").write_text("[structures]\nred = 1\ngreen = 2\nblue = 3\n")
    first, _, last = (stage["sites"] for stage in simulate(data, MASKS | QUICK)["stages"])
    assert (first["c"]["structures"], first["c"]["false_alarm_rate"]) == ({}, None)
    counted = {
        site: {
            name: (each["present"], each["absent"]) for name, each in scores["structures"].items()
        }
        for site, scores in last.items()
    }
    assert counted["a"] == counted["b"] == {"green": (1, 1), "red": (1, 1)}
    assert counted["c"] == {"blue": (0, 2)}
