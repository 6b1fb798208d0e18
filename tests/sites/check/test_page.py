import base64
import csv
import html
import io
import json
import os
import re

import nibabel
import numpy as np
import pytest
from PIL import Image

from tests.helpers import write_masked_federation, write_table
from tests.sites.check.test_check import write


@pytest.fixture
def page(command, tmp_path):
    def run(*options, code=0):
        result = command("check", tmp_path / "data", "--html", tmp_path / "page.html", *options)
        assert result.code == code, result.err
        return (tmp_path / "page.html").read_text(encoding="utf-8")

    return run


def pictures(text, kind="input"):
    found = re.findall(rf'class="{kind}" alt="(.*?)" src="data:image/png;base64,(.*?)"', text)
    return [
        (html.unescape(name), np.array(Image.open(io.BytesIO(base64.b64decode(data)))))
        for name, data in found
    ]


def test_it_shows_training_cases_of_every_class_as_the_model_gets_them(
    tmp_path, page, command, tiny_weights
):
    write(site := tmp_path / "data" / "north", {"red": 40, "green": 10})
    for file in (site / "images").iterdir():
        wide = Image.new("RGB", (96, 32), "white")
        wide.paste(Image.open(file).resize((32, 32)), (32, 0))
        wide.save(file)
    text = page(
        "--set",
        "image.size=32",
        "--set",
        "image.fit=crop",
        "--set",
        f"backbone.name={tiny_weights}",
        "--set",
        "backbone.top_blocks=2",
    )
    rows = {
        row["file"]: row for row in csv.DictReader(io.StringIO(command("split", site.parent).out))
    }
    shown = pictures(text)
    assert sorted(rows[name]["label"] for name, _ in shown) == ["green"] * 6 + ["red"] * 6
    assert {rows[name]["split"] for name, _ in shown} == {"train"}
    for name, pixels in shown:
        assert np.array_equal(pixels, np.array(Image.open(site / name))[:, 32:64])
    assert "<td>96 \u00d7 32</td>" in text
    sides = [row["split"] for row in rows.values() if row["label"] == "red"]
    counts = "".join(f"<td>{sides.count(side)}</td>" for side in ("train", "validation", "test"))
    assert counts in text


def test_it_is_private_self_contained_and_keeps_text_as_text(tmp_path, page, command):
    write(tmp_path / "data" / "north", {"<script>x</script>": 8, "green": 8})
    text = page()
    assert "This page is patient data" in text
    assert "<script" not in text
    assert "&lt;script&gt;x" in text
    assert set(re.findall(r'(?:src|href)="(data:|#|.)', text)) == {"data:", "#"}
    assert os.name == "nt" or (tmp_path / "page.html").stat().st_mode & 0o077 == 0
    result = command("check", tmp_path / "data", "--html", tmp_path / "page.html", "--json")
    assert json.loads(result.out) == json.loads(command("check", tmp_path / "data", "--json").out)


@pytest.mark.parametrize("name", ["notes.html", "labels.csv", "nowhere/page.html"])
def test_no_other_file_is_overwritten(tmp_path, command, name):
    write(tmp_path / "data" / "north")
    (tmp_path / "notes.html").write_text("mine")
    result = command("check", tmp_path / "data", "--html", tmp_path / name)
    assert (result.code, result.out) == (2, "")
    assert (tmp_path / "notes.html").read_text() == "mine"


def test_a_site_with_errors_does_not_cost_the_page(tmp_path, page):
    write(tmp_path / "data" / "north")
    (tmp_path / "data" / "south").mkdir()
    text = page(code=2)
    assert pictures(text)
    assert "A run would stop" in text
    assert "cannot be shown" in text


def test_a_structure_has_one_colour_at_every_site(tmp_path, page):
    write_masked_federation(tmp_path / "data")
    text = page("--task", "segmentation")
    keys = dict(re.findall(r'background: rgb\((.*?)\)"></span>(\w+)', text))
    for figure in text.split("<figure")[1:]:
        ((_, outline),) = pictures(figure, "outline")
        colours = {", ".join(map(str, rgb[:3])) for rgb in outline[outline[..., 3] > 0]}
        named = re.search("<b>(.*?)</b>", figure)[1]
        assert (", ".join(sorted(keys[each] for each in colours)) or "none") == named
    assert sorted(keys.values()) == ["green", "red"]


def test_a_volume_is_cut_through_its_mask(tmp_path, page):
    (site := tmp_path / "data" / "north").mkdir(parents=True)
    rng, affine = np.random.default_rng(0), np.diag([0.5, 0.5, 3, 1])
    for n in range(10):
        mask = np.zeros((16, 16, 8), np.uint8)
        mask[2:6, 9:14, 6] = 1
        image = (rng.random(mask.shape) + 9 * mask).astype(np.float32)
        nibabel.save(nibabel.Nifti1Image(image, affine), site / f"{n}.nii")
        nibabel.save(nibabel.Nifti1Image(mask, affine), site / f"{n}_mask.nii")
    write_table(
        site / "labels.csv", [{"file": f"{n}.nii", "mask": f"{n}_mask.nii"} for n in range(10)]
    )
    text = page()
    assert "<td>16 \u00d7 16 \u00d7 8</td>\n<td>0.5 \u00d7 0.5 \u00d7 3</td>" in text
    shown = pictures(text)
    assert len(shown) > 3
    for (_, image), (_, outline) in zip(shown, pictures(text, "outline"), strict=True):
        bright = np.argwhere(image > image.max() / 2).mean(0) / image.shape
        drawn = np.argwhere(outline[..., 3]).mean(0) / outline.shape[:2]
        assert drawn == pytest.approx(bright, abs=0.03)


def test_findings_show_by_their_names(tmp_path, page):
    for name, column in (("north", "oedema"), ("south", "nodule")):
        rows = write(site := tmp_path / "data" / name, {"red": 30})
        marks = [{"mass": n % 2, column: n // 2 % 2} for n in range(30)]
        write_table(
            site / "labels.csv", [{"file": r["file"]} | m for r, m in zip(rows, marks, strict=True)]
        )
    text = page("--task", "multilabel", "--set", "schedule=listed")
    assert {"none", "mass", "mass, oedema", "nodule"} <= {
        *re.findall("<figcaption><b>(.*?)<", text)
    }
    assert "mass=" not in text
