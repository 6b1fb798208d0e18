import shutil
from types import SimpleNamespace
from urllib.parse import urlencode, urlsplit

import pytest
from playwright.sync_api import expect

from tests.dashboard.browser import chromium, dashboard, settle
from tests.dashboard.browsing.looking import TITLES
from tests.dashboard.scenes import (
    simulate,
    write_graded_site,
    write_synthetic_masks,
)
from tests.findings import write_finding_federation
from tests.server.runs.test_segmentation import MASKS


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    """It must ask for nothing but the dashboard, and no script may fail."""
    page, requests, errors = browser.new_page(), [], []
    page.set_default_timeout(120_000)
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", errors.append)
    yield page
    page.close()
    assert {urlsplit(url).hostname for url in requests} <= {"127.0.0.1", None}
    assert not errors


@pytest.fixture(scope="session")
def finished(awkward, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    workspace = shutil.copytree(awkward.workspace, folder / "workspace")
    masks = write_synthetic_masks(folder / "masks")
    runs = {
        "alone": simulate(folder, awkward.data, awkward.settings, method="local"),
        "reseeded": simulate(folder, awkward.data, awkward.settings, seed=1),
        "findings": simulate(folder, write_finding_federation(folder / "findings", 160), tiny),
        "grades": simulate(folder, write_graded_site(folder / "grades"), tiny),
        "masks": simulate(folder, masks, tiny | MASKS),  # The latest, which opens by default.
    }
    with dashboard(workspace) as address:
        yield SimpleNamespace(
            address=address, workspace=workspace, report=awkward.report, folder=folder, **runs
        )


@pytest.fixture
def visit(page, finished):
    def go(path, report=finished.report, **choices):
        page.goto(f"{finished.address}/{path}?{urlencode({'run': report['run']} | choices)}")
        settle(page, TITLES[path])
        expect(page.get_by_text("For research. Not for diagnosis.")).to_be_visible()
        return report

    return go
