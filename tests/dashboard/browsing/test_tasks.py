"""Each task besides classification, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.dashboard.browser import dashboard, settle
from tests.dashboard.browsing.looking import TITLES, table, tour, with_interval
from tests.dashboard.scenes import (
    simulate,
)
from tests.server.runs.clinic import edit
from tests.sites.studies.views import BOTH, write_pair

pytestmark = [pytest.mark.browser, pytest.mark.timeout(600)]


def test_a_segmentation_shows_dice_and_is_marked_synthetic(page, visit, finished):
    report = visit("", finished.masks)
    scores = report["stages"][-1]["pooled"]
    assert table(page, "hospitals")["All hospitals so far"]["Dice"] == with_interval(scores, "dice")
    for _ in tour(page):
        expect(page.get_by_text("Synthetic data")).to_be_visible()
        expect(page.get_by_test_id("stMain")).not_to_contain_text("ccuracy")
    page.locator("input[type=file]").set_input_files(finished.folder / "masks" / "east" / "1.png")
    expect(page.get_by_text("The model's outline", exact=True)).to_be_visible()
    visit("hospital", report, hospital="*")
    red = scores["structures"]["red"]
    assert table(page, "structures")["red"]["Dice"] == with_interval(red, "dice")
    lesions = table(page, "lesions")["red"]
    assert lesions["Share found"] == with_interval(red, "lesion_sensitivity")
    assert [int(lesions[title]) for title in ("Found", "Missed", "False")] == [
        red[key] for key in ("lesions_found", "lesions_missed", "false_lesions")
    ]
    expect(page.locator("table[data-name=volume]")).to_have_count(0)


def test_several_findings_are_shown_one_by_one(page, visit, finished):
    report = visit("hospital", finished.findings, hospital="north")
    own = report["stages"][-1]["sites"]["north"]
    shown = table(page, "findings")
    assert {name: row["AUROC"] for name, row in shown.items()} == {
        name: with_interval(row, "finding_auroc") for name, row in own["findings"].items()
    }
    expect(page.get_by_text("No test case here is known to have or to lack blue")).to_be_visible()
    for _ in tour(page):
        expect(page.locator(".fs-error")).to_have_count(0)
    image = finished.folder / "findings" / "east" / "2019-005.png"
    page.locator("input[type=file]").set_input_files(image)
    expect(
        page.get_by_text(re.compile("The model reports (red and blue|blue and red)"))
    ).to_be_visible()


def test_joined_and_cropped_images_are_counted_as_cases(page, tiny, tmp_path):
    for site in (pair := write_pair(tmp_path / "pair", 40, doubt=0.2)).iterdir():
        edit(site, lambda row: {k: v for k, v in row.items() if k != "patient_id"})
    described = "".join(f"[sites.{n}]\ncolumns.patient_id = ''\n" for n in ("north", "east"))
    (pair / "federation.toml").write_text(described)
    report = simulate(tmp_path, pair, tiny | BOTH | {"positive": ["red"], "split.test": 0.4})
    tested, seen = report["stages"][-1]["pooled"]["n"], {}
    assert tested == sum(site["splits"]["test"] for site in report["sites"].values()) < 40
    with dashboard(tmp_path / "workspace") as address:
        for path in ("", "hospital", "study", "inside", "sent", "try"):
            page.goto(f"{address}/{path}")
            settle(page, TITLES[path])
            expect(page.locator(".fs-error")).to_have_count(0)
            seen[path] = page.locator("body").inner_text()
    assert f"of {tested} test cases" in seen["inside"]
    assert "No case here has a patient id, so results are only by case." in seen["study"]
    assert "Each image was cropped to its mask" in "".join(seen.values())
    assert "also counts its training images" in seen["sent"]
    assert "This model needs a mask for each image." in seen["try"]
    assert not re.findall(r".*(?:\d|test|positive|or) images.*", "\n".join(seen.values()))


def test_grades_are_shown_by_distance(page, visit, finished):
    scores = visit("hospital", finished.grades, hospital="*")["stages"][-1]["pooled"]
    right, one, two = scores["by_distance"]
    shown = table(page, "distances")
    assert [int(row["Test cases"]) for row in shown.values()] == [right["n"], one["n"], two["n"]]
    assert int(shown["1 grade off"]["Too low"]) == one["too_low"] > 0
    expect(page.get_by_text(f"as weighted kappa, is {scores['kappa']:.3f}")).to_be_visible()
    expect(page.get_by_text(f"two or more grades off in {two['n']} of")).to_be_visible()
    assert [*table(page, "diagnoses")] == ["red", "green", "blue"]
