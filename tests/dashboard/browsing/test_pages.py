"""Every page in Chromium. The expected numbers are formatted here, from the report."""

import csv
import io
import json
import re
import shutil
from itertools import combinations
from urllib.parse import parse_qs, urlencode, urlsplit

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from server.compare.validation.record import latest_validation
from server.reporting.reports import build_report, compare_runs
from server.store.workspace import Workspace
from tests.dashboard.browser import dashboard, settle
from tests.dashboard.browsing.looking import (
    TITLES,
    choices,
    download,
    marks,
    points,
    table,
    tour,
    with_interval,
)
from tests.dashboard.invented import answering, record
from tests.dashboard.scenes import (
    FORMULA,
    MARKED_UP,
    by_the_calendar,
    held_run,
    simulate,
)
from tests.dashboard.test_marks import RIVALS

pytestmark = [pytest.mark.browser, pytest.mark.timeout(600)]


def test_the_overview_shows_the_reports_numbers(page, visit):
    report = visit("")
    last, shown = report["stages"][-1], table(page, "hospitals")
    assert list(shown) == ["north", MARKED_UP, FORMULA, "All hospitals so far"]
    for name in ("north", MARKED_UP):
        scores = last["sites"][name]
        assert shown[name]["Test cases"] == f"{scores['n']} from {scores['patients']} patients"
        assert shown[name]["Accuracy"] == with_interval(scores, "accuracy")
        balanced = with_interval(scores, "site_mean_balanced")
        assert shown[name]["Balanced accuracy"].startswith(balanced)
    assert shown["All hospitals so far"]["Accuracy"] == with_interval(last["pooled"], "accuracy")
    assert "too few to judge" in shown[FORMULA]["Accuracy"]
    sentences = page.locator(".fs-sentences").first
    expect(sentences).to_contain_text(f"right in {report['summary']['final_accuracy']:.1%}")
    expect(sentences).to_contain_text(f"score {report['summary']['majority_accuracy']:.1%}")
    chart = page.get_by_test_id("stVegaLiteChart")
    # The last site's first image is of 31 January, and the day of a visit never leaves a site.
    for label in ("2015", "May 2019", f"{FORMULA}2022", "New: =1+1 and blue", MARKED_UP):
        expect(chart).to_contain_text(label)


def test_the_curves_follow_the_switch_and_leave_out_the_tiny_hospital(page, visit):
    report = visit("")

    def check(metric, title):
        for name in ("north", MARKED_UP):
            drawn = [mark for mark in marks(page, "symbol") if f"Tested at: {name}" in mark]
            shown = [int(re.search(rf"{title}: (\d+)%", mark)[1]) for mark in drawn]
            scores = [100 * stage["sites"][name][metric] for stage in report["stages"]]
            assert shown == pytest.approx(scores, abs=0.501)
        assert not [mark for mark in marks(page, "symbol") if f"Tested at: {FORMULA}" in mark]

    check("site_mean_balanced", "Balanced accuracy")
    page.get_by_test_id("stRadio").get_by_text("Accuracy", exact=True).click()
    expect(page.get_by_test_id("stVegaLiteChart")).not_to_contain_text("Balanced accuracy")
    settle(page, "Overview")
    check("accuracy", "Accuracy")
    expect(page.get_by_text(f"too small to plot at {FORMULA}.")).to_be_visible()


def test_a_hospitals_page_shows_the_reports_numbers(page, visit, finished):
    report = visit("hospital", hospital=MARKED_UP)
    details = report["details"]["sites"][MARKED_UP]
    for name in report["sites"][MARKED_UP]["classes"]:
        row, found = table(page, "diagnoses")[name], details["classes"][name]
        counts = f"{found['true_positives']} of {found['n']}"
        assert row["Sensitivity"] == f"{with_interval(found, 'sensitivity')} {counts}"
        assert row["Specificity"].startswith(with_interval(found, "specificity"))
    screening, figures = details["screening"], page.locator(".fs-figures").nth(1)
    expect(figures).to_contain_text(f"Missed{screening['missed']} of {screening['positive']} ")
    expect(figures).to_contain_text(
        f"alarms{screening['false_alarms']} of {screening['negative']} "
    )
    women = details["subgroups"]["sex"]["groups"]["female"]
    assert table(page, "subgroups")["sex: female"]["Accuracy"] == with_interval(women, "accuracy")
    for truth, answers in details["confusion"].items():
        for answer, count in answers.items():
            parts = (f"True diagnosis: {truth};", f"answer: {answer};", f"Cases: {count};")
            assert any(all(p in f"{mark};" for p in parts) for mark in marks(page, "rect", 1))
    joining = details["changes"]["on_joining"]["accuracy"]
    row = table(page, "joining")["Accuracy, over its own turn"]
    assert (row["Before"], row["After"]) == (f"{joining['before']:.1%}", f"{joining['after']:.1%}")
    alone = finished.alone["stages"][-1]["sites"][MARKED_UP]["accuracy"]
    assert table(page, "alone")["Accuracy"]["Alone"] == f"{alone:.1%}"


def test_a_hospital_sees_its_missed_cancers_turn_by_turn(page, visit):
    report = visit("hospital", hospital=MARKED_UP)
    found = [stage["sites"][MARKED_UP]["screening"] for stage in report["stages"]]
    expected = [f"{each['missed']} of {each['positive']} patients" for each in found]
    assert [row["Missed"] for row in table(page, "missed").values()] == expected
    assert [mark.split("Missed: ")[1] for mark in marks(page, "symbol")] == expected
    expect(page.get_by_text(f"screening missed {expected[-1]} with red here")).to_be_visible()


def test_a_hospital_keeps_its_colour_across_runs_and_pages(page, workspace):
    def drawn(path, run, **choices):
        page.goto(f"{address}/{path}?{urlencode({'run': run} | choices)}")
        settle(page, TITLES[path])
        dots = page.locator(".mark-symbol.role-mark > *").evaluate_all(
            "all => all.map(dot => [dot.ariaLabel, getComputedStyle(dot).fill])"
        )
        swatches = page.locator(".fs-swatch").evaluate_all(
            "all => all.map(i => [i.parentNode.textContent, getComputedStyle(i).backgroundColor])"
        )
        named = ((re.search(r"Tested at: (\w)\b", label or ""), fill) for label, fill in dots)
        return {
            *map(tuple, swatches),
            *((at[1], fill) for at, fill in named if at and fill[:4] == "rgb("),
        }

    first, second, third, *_ = RIVALS
    for run, names in {"r1": [third, second], "r2": [first, third]}.items():
        sites = [answering(name, [20, 20, 20], [2, 5, 5], [3, 5, 5]) for name in names]
        record(Workspace(workspace), sites, run_id=run)
    with dashboard(workspace) as address:
        pages = drawn("", "r1"), drawn("", "r2"), drawn("hospital", "r2", hospital=third)
    assert [len(each) for each in pages] == [2, 2, 1]
    seen = set().union(*pages)
    assert len(seen) == len({colour for _, colour in seen}) == 3


def test_a_tiny_hospital_is_told_so_and_gets_no_curve(page, visit):
    visit("hospital", hospital=FORMULA)
    expect(page.get_by_text("so every figure here is rough")).to_be_visible()
    expect(page.get_by_test_id("stVegaLiteChart")).to_have_count(1)  # The confusion matrix.


def test_the_address_keeps_the_run_and_the_hospital(page, visit, finished):
    report = visit("hospital", finished.reseeded)
    page.get_by_role("combobox", name="Hospital").click()
    page.get_by_role("option", name=MARKED_UP).click()
    page.wait_for_url(lambda url: parse_qs(urlsplit(url).query).get("hospital") == [MARKED_UP])
    settle(page, "My hospital")
    expect(page.locator("table[data-name=diagnoses]")).to_contain_text("blue")
    for _ in tour(page):
        assert choices(page).items() >= {"run": report["run"], "hospital": MARKED_UP}.items()
    page.goto(page.url.replace("/try", "/hospital"))
    settle(page, "My hospital")
    scores = report["stages"][-1]["sites"][MARKED_UP]
    expect(page.locator(".fs-figures").first).to_contain_text(with_interval(scores, "accuracy"))


def test_one_press_of_back_undoes_one_step(page, finished):
    page.goto("data:text/plain,elsewhere")
    page.goto(finished.address)
    settle(page, "Overview")
    page.get_by_role("link", name="My hospital").click()
    settle(page, "My hospital")
    assert choices(page) == {"run": finished.masks["run"]}
    page.go_back()
    settle(page, "Overview")
    page.go_back()
    assert page.url.endswith("elsewhere")


def test_each_hospitals_misses_download_under_its_own_name(page, visit):
    report = visit("hospital", hospital="north")
    with page.expect_download() as started:
        page.get_by_role("button", name="Download CSV").first.click()
    assert started.value.suggested_filename == f"{report['run']}-north-screening.csv"
    (row,) = csv.DictReader(io.StringIO(started.value.path().read_text("utf-8-sig")))
    found = report["details"]["sites"]["north"]["screening"]
    assert (row["Hospital"], row["Run"]) == ("north", report["run"])
    assert (int(row["Missed"]), int(row["False alarms"])) == (
        found["missed"],
        found["false_alarms"],
    )


@pytest.mark.parametrize("path", ["", "forgetting"])
def test_no_name_is_cut_or_overprinted_on_any_screen(page, workspace, path):
    names = [*(f"University Hospital of the North, Campus {c}" for c in "AB"), *"cdefg"]
    missed = [[stage, 5, 5] for stage in range(7)]
    record(Workspace(workspace), [answering(name, [20, 20, 20], *missed) for name in names])
    with dashboard(workspace) as address:
        page.goto(f"{address}/{path}")
        for width in (390, 1024, 1400):
            page.set_viewport_size({"width": width, "height": 900})
            page.wait_for_timeout(1000)  # Charts are fitted a moment after the window.
            settle(page, TITLES[path])
            chart = page.get_by_test_id("stVegaLiteChart")
            assert "\N{HORIZONTAL ELLIPSIS}" not in chart.text_content()
            frame = chart.locator("svg.marks").bounding_box()
            boxes = chart.locator("svg.marks text").evaluate_all(
                "all => all.map(text => text.getBoundingClientRect().toJSON())"
            )
            assert all(box["right"] <= frame["x"] + frame["width"] + 1 for box in boxes)
            for one, other in combinations(boxes, 2):
                across = min(one["right"], other["right"]) - max(one["left"], other["left"])
                down = min(one["bottom"], other["bottom"]) - max(one["top"], other["top"])
                assert min(across, down) < 2
            holder = page.get_by_test_id("stElementContainer").filter(has=chart)
            assert holder.evaluate(
                "it => (it.scrollLeft = 9999, it.scrollLeft + it.clientWidth)"
            ) >= (frame["width"] - 1)


def test_an_address_with_an_unknown_run_shows_no_other(page, visit, finished):
    visit("", {"run": "*gone*"})
    expect(page.get_by_text("This workspace has no run '*gone*'.")).to_be_visible()
    expect(page.locator("table")).to_have_count(0)
    page.get_by_role("button", name="Show the latest run").click()
    expect(page.locator(".fs-byline")).to_contain_text(finished.masks["run"])


def test_forgetting_shows_each_stage_at_each_hospital(page, visit):
    report = visit("forgetting")
    since = report["details"]["sites"]["north"]["changes"]["since_joining"]["accuracy"]
    row = table(page, "forgetting")["north"]
    assert points(row["Change in accuracy"]) == round(100 * since["difference"], 1)
    squares = page.locator(".mark-text.role-mark text").all_text_contents()
    assert sorted(squares) == sorted(
        f"{stage['sites'][name]['site_mean_balanced']:.1%}"
        for stage in report["stages"]
        for name in ("north", MARKED_UP)
    )


def test_runs_are_compared_with_their_spread_and_a_warning(page, visit, finished):
    report = visit("compare")
    first, second = (run["summary"]["final_accuracy"] for run in (report, finished.reseeded))
    deviation = 100 * abs(first - second) / 2**0.5
    row = table(page, "methods")["routed"]
    assert row["Accuracy"] == f"{(first + second) / 2:.1%} SD {deviation:.1f} points"
    expect(page.get_by_text("not all tested on the same cases")).to_be_visible()
    paired = compare_runs(Workspace(finished.workspace), report["run"], finished.alone["run"])
    gap = table(page, "against")["All hospitals so far"]["Change in accuracy"]
    assert points(gap) == round(100 * paired["pooled"]["accuracy"]["difference"], 1)


def test_the_page_for_a_paper_shows_the_flow_calibration_and_decision_curves(
    page, awkward, tmp_path
):
    report = simulate(tmp_path, awkward.data, awkward.settings | {"min_class_size": 1})
    with dashboard(tmp_path / "workspace") as address:
        page.goto(f"{address}/study")
        settle(page, "For a paper")
        check_the_study(page, report)


def check_the_study(page, report):
    cases = sum(site["cases"] for site in report["sites"].values())
    expect(page.locator(".fs-flow")).to_contain_text(f"Included: {cases} cases")
    details = report["details"]["pooled"]
    expect(page.get_by_text("Each test patient has one image")).to_be_visible()
    found = details["risks"]["screening"]
    slope = table(page, "calibration")["red (by patient)"]["Slope"]
    assert slope.startswith(f"{found['calibration']['slope']:.3f}")
    assert len(marks(page, "symbol")) == len(found["calibration"]["groups"])
    drawn = re.findall(r"per 100: (\S?[\d.]+)", marks(page, "symbol", 1)[0])[0]
    assert points(drawn) == pytest.approx(100 * found["net_benefit"][0]["model"], abs=0.06)


def test_the_inside_shows_routing_prototypes_losses_fusion_and_ranks(page, visit):
    report = visit("inside")
    charts = page.get_by_test_id("stVegaLiteChart")
    expect(charts).to_have_count(5)

    def numbers(chart):
        return charts.nth(chart).locator(".mark-text.role-mark text").all_text_contents()

    sites, order = report["details"]["sites"], report["order"]
    assert numbers(0) == [str(sites[a]["routing"].get(b, 0)) for a in order for b in order]
    assert len(numbers(1)) == len(report["prototypes"]["labels"]) ** 2
    ranks = [block for stage in report["stages"] for block in stage["training"]["ranks"]]
    assert numbers(4) == [str(sum(block)) for block in ranks]


def test_what_left_downloads_as_csv_without_formulas(page, visit):
    report = visit("sent")
    expect(page.get_by_text(f"{FORMULA} teaches the model nothing about blue")).to_be_visible()
    file = download(page, page.get_by_role("button", name="Download CSV").first)
    rows = list(csv.DictReader(io.StringIO(file.read_text("utf-8-sig"))))
    assert [row["Hospital"] for row in rows] == ["north", MARKED_UP, f"'{FORMULA}"]
    for row, name in zip(rows, report["order"], strict=True):
        sent = report["sites"][name]["sent"]
        assert int(row["Adapter weights (bytes)"]) == sent["adapter weights"]
        assert int(row["In all (bytes)"]) == sum(sent.values())


def test_the_button_gives_a_report_that_stands_alone(page, visit, tmp_path):
    report = visit("")
    on_screen = table(page, "hospitals")
    file = download(page, page.get_by_role("button", name="Download the report"))
    page.goto(shutil.copy(file, tmp_path / "report.html").as_uri())
    assert table(page, "hospitals") == on_screen
    assert set(page.locator("section > h1").all_text_contents()) > set(report["order"])
    widths = page.locator("img").evaluate_all("all => all.map(img => img.naturalWidth)")
    assert len(widths) > 10
    assert min(widths) > 200


def test_an_image_gets_the_answer_that_python_gives(page, visit, finished, awkward, command):
    report, image = visit("try"), awkward.data / "north" / "images" / "000.png"
    folders = ["--workspace", finished.workspace, "--to", "model"]
    assert command("export", report["run"], *folders).code == 0
    (expected,) = json.loads(command("predict", "model", image, "--json").out)
    before = sorted(finished.folder.rglob("*"))

    def upload(name, content):
        file = {"name": name, "mimeType": "application/octet-stream", "buffer": content}
        page.locator("input[type=file]").set_input_files(file)

    upload("*scan*.png", image.read_bytes())
    expect(page.locator("table[data-name=likeness]")).to_be_visible()
    shown = {name: row["Probability"] for name, row in table(page, "answer").items()}
    assert shown == {name: f"{share:.1%}" for name, share in expected["probabilities"].items()}
    expect(page.get_by_text("The image looks most like those of north.")).to_be_visible()
    flag = "would flag" if expected["positive"] else "would not flag"
    expect(page.get_by_text(f"Screening for red {flag} this image.")).to_be_visible()
    expect(page.get_by_text("Where the model looked")).to_be_visible()

    stripes = io.BytesIO()
    Image.fromarray(np.tile(np.uint8([0, 255]), (16, 8))).save(stripes, "PNG")
    upload("stripes.png", stripes.getvalue())
    expect(page.get_by_text("This image is unlike those of every hospital")).to_be_visible()
    upload("*notes*.txt", b"no image")
    expect(page.locator(".fs-error")).to_contain_text("*notes*.txt")
    assert sorted(finished.folder.rglob("*")) == before


def test_a_models_life_is_shown_and_a_worse_one_is_not_opened_by_default(page, life):
    def go(path, report):
        page.goto(f"{address}/{path}?run={report['run']}")
        settle(page, TITLES[path])

    with dashboard(life.workspace.folder) as address:
        page.goto(address)
        settle(page, "Overview")
        expect(page.locator(".fs-byline")).to_contain_text(life.updated["run"])
        expect(
            page.get_by_text(f"worse at some hospital, in run {life.harmed['run']}")
        ).to_be_visible()
        expect(page.get_by_test_id("stVegaLiteChart")).to_contain_text("Update 1")
        assert marks(page, "symbol").count("It came back") == 2

        go("", life.harmed)
        for _ in tour(page):
            expect(page.locator(".fs-byline")).to_contain_text("Made worse by an update.")
        go("history", life.harmed)
        runs = [life.first["run"], life.updated["run"], f"{life.harmed['run']} (this run)"]
        assert list(table(page, "lineage")) == runs
        assert table(page, "review")["north"]["Verdict"] == "worse"
        swatches = page.locator("[data-name=every-turn] .fs-swatch").all()
        assert len({swatch.bounding_box()["y"] for swatch in swatches}) == len(swatches) > 1

        go("drift", life.first)
        looks = {period: row["How they look"] for period, row in table(page, "drift-1").items()}
        assert [period for period in looks if looks[period] == "changed"] == ["2024-02"]
        for chart in (0, 1):
            alarms = [mark for mark in marks(page, "symbol", chart) if "Alarm: yes" in mark]
            assert ["2024-02" in mark for mark in alarms] == [True]

        go("external", life.first)
        found = latest_validation(life.workspace)["sites"][MARKED_UP]["external"]
        shown = table(page, "external")[MARKED_UP]["The others' model"]
        assert shown == with_interval(found, "site_mean_balanced")
        assert len(marks(page, "symbol")) == 9


def test_curves_run_along_the_calendar(page, tiny, tmp_path):
    by_the_calendar(tmp_path, tiny)
    with dashboard(tmp_path / "workspace") as address:
        page.goto(address)
        settle(page, "Overview")
        chart = page.get_by_test_id("stVegaLiteChart")
        expect(chart).to_contain_text("2020 Q22020 Q32020 Q42021 Q12021 Q2")
        assert marks(page, "symbol").count("It came back") == 3
        assert len(list(tour(page))) == len(TITLES)


def test_a_workspace_is_followed_from_empty_through_running_to_failed(
    page, awkward, tmp_path, workspace, command
):
    with dashboard(workspace) as address:
        page.goto(address)
        for _ in tour(page):
            expect(page.locator("code").first).to_contain_text("fedsim run")
        assert not workspace.exists()
        page.evaluate("window.neverReloaded = true")

        with held_run(tmp_path, awkward.data, awkward.settings) as run:
            banner = page.locator(".fs-info").first
            expect(banner).to_contain_text("Running. The results are those after 1 of 3")
            for _ in tour(page):
                expect(banner).to_contain_text("Running.")
            page.get_by_role("link", name="Overview").click()
            settle(page, "Overview")
            drawing = page.locator("[data-testid=stVegaLiteChart] svg.marks").element_handle()
            page.wait_for_timeout(7000)  # Two looks at the workspace, with no news.
            assert drawing.evaluate("svg => svg.isConnected")

            run.released.release()
            run.wait()
            expect(banner).to_contain_text("after 2 of 3")
            settle(page, "Overview")
            scores = build_report(run.workspace)["stages"][1]["pooled"]
            shown = table(page, "hospitals")
            assert shown["All hospitals so far"]["Accuracy"] == with_interval(scores, "accuracy")
            assert shown[FORMULA]["Joined"] == "not yet"

        for _ in tour(page):
            expect(page.locator(".fs-error")).to_contain_text("This run failed.")
            expect(page.locator(".fs-error")).to_contain_text("The <i>disk</i> is *full*.")
        resume = page.locator("code").first.text_content().split()[1:]
        assert resume[:3] == ["run", "--resume", run.run_id]
        assert command(*resume).code == 0
        expect(page.locator("input[type=file]")).to_be_attached()
        expect(page.locator(".fs-error")).to_have_count(0)
        assert page.evaluate("window.neverReloaded")
