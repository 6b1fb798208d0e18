"""The page for trying an image, without a browser and in one."""

import csv
import io
import shutil
import zipfile

import nibabel
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from streamlit.testing.v1 import AppTest

from dashboard.blocks import Command
from dashboard.runs import Runs
from dashboard.views.oversight.drift import how_to_watch
from server.reporting.reports import build_report
from server.store.workspace import Workspace
from tests.dashboard.browser import chromium, dashboard, settle
from tests.dashboard.scenes import simulate
from tests.helpers import for_method
from tests.sites.imaging import builders
from tests.sites.inference.test_loops import write_loop


def script(folder):
    from dashboard.runs import Runs
    from dashboard.screen.trial import try_an_image
    from server.reporting.reports import build_report
    from server.store.workspace import Workspace

    try_an_image(Runs(Workspace(folder)), build_report(Workspace(folder)))


def text_of(workspace, name=None, content=b"", hospital=None):
    app = AppTest.from_function(script, args=(workspace,), default_timeout=60).run()
    if hospital:
        app.selectbox[0].select(hospital).run()
    if name:
        app.file_uploader[0].upload(name, content).run()
    assert not app.exception
    labels = [uploader.label for uploader in app.file_uploader]
    return " ".join([*labels, *(element.proto.body for element in app.get("html"))])


def stripes():
    file = io.BytesIO()
    Image.fromarray(np.tile(np.uint8([0, 255]), (16, 8))).save(file, "PNG")
    return file.getvalue()


def test_an_unfamiliar_image_looks_like_no_hospital(awkward):
    known = (awkward.data / "north/images/000.png").read_bytes()
    assert "Looks like" in text_of(awkward.workspace, "a.png", known)
    assert "prevalence at north" in text_of(awkward.workspace, "a.png", known, "north")
    text = text_of(awkward.workspace, "banana.png", stripes())
    assert "unlike those of every hospital" in text
    assert "ooks like" not in text
    assert "most like" not in text


def test_a_refusal_advises_only_what_this_page_can_do(awkward):
    packed, volume = io.BytesIO(), nibabel.Nifti1Image(builders.PHANTOM, np.eye(4))
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("word/document.xml", "")
    pair = nibabel.Nifti1Pair(builders.PHANTOM, np.eye(4))
    for name, content, cause in (
        ("a. b.docx", packed.getvalue(), "a. b.docx is damaged, or is not in a format"),
        ("head.nii", volume.to_bytes(), "head.nii is a 3D volume, and this model reads 2D images."),
        ("head.hdr", pair.header.binaryblock, "head.hdr is half of a .hdr/.img pair."),
        ("torn.png", stripes()[:50], "torn.png"),
    ):
        text = text_of(awkward.workspace, name, content)
        assert cause in text
        assert "Choose another file: a 2D image" in text
        assert not any(word in text for word in ("NIfTI", "Unpack", "beside", "leave it out"))


def test_a_loop_says_how_it_was_judged(awkward, tmp_path):
    loop = write_loop(tmp_path / "loop.dcm", [awkward.data / "north/images/000.png"] * 3)
    assert "All 3 frames were judged: 3 red" in text_of(awkward.workspace, "l", loop.read_bytes())


def test_hospitals_alone_have_no_model_to_try(awkward, tmp_path):
    simulate(tmp_path, awkward.data, awkward.settings, method="local")
    text = text_of(tmp_path / "workspace")
    assert "no one model to try" in text
    assert "Choose a 2D" not in text


def test_a_model_that_keeps_cases_is_not_offered(awkward, tmp_path):
    for method in ("simplecil", "tip-adapter"):
        simulate(tmp_path, awkward.data, for_method(awkward.settings, method), method=method)
    text, workspace = text_of(tmp_path / "workspace"), Workspace(tmp_path / "workspace")
    assert ("no model to try" in text, "Choose a 2D" in text) == (True, False)
    runs = Runs(workspace)
    assert runs.entries[runs.default()].method == "simplecil"
    assert Command not in map(type, how_to_watch(workspace, build_report(workspace)))


@pytest.mark.browser
@pytest.mark.timeout(600)
def test_an_upload_gets_no_address_and_its_csv_keeps_the_warning(awkward, workspace):
    shutil.copytree(awkward.workspace, workspace)
    with dashboard(workspace) as address, chromium() as browser:
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(f"{address}/try")
        settle(page, "Try an image")
        file = {"name": "banana.png", "mimeType": "image/png", "buffer": stripes()}
        page.locator("input[type=file]").set_input_files(file)
        expect(page.get_by_text("Where the model looked")).to_be_visible()
        page.wait_for_timeout(4000)  # The answer must outlast a look at the workspace.
        settle(page, "Try an image")
        pictures = page.get_by_test_id("stMain").locator("img")
        expect(pictures).to_have_count(2)
        assert pictures.evaluate_all("all => all.map(img => img.naturalWidth)") == [16, 16]
        assert not [url for url in requests if url.startswith(f"{address}/media")]
        held = page.request.get(f"{address}/_stcore/metrics").text()
        assert "UploadedFileManager" not in held
        with page.expect_download() as started:
            page.get_by_role("button", name="Download CSV").click()
        rows = list(csv.DictReader(started.value.path().read_text("utf-8-sig").splitlines()))
    assert {(row["File"], row["Warning"][:20]) for row in rows} == {
        ("banana.png", "This image is unlike")
    }
