"""A dashboard in a process of its own, and Chromium to look at it."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

_QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
expect.set_options(timeout=120_000)


@contextmanager
def chromium():
    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert program, "Install Chromium, or name its program in the variable CHROMIUM."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        yield browser
        browser.close()


@contextmanager
def dashboard(workspace):
    """Yields its address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    command = ["-m", "fedsim", "dashboard", "--workspace", str(workspace), "--port", str(port)]
    environment = {key: value for key, value in os.environ.items() if key != "FEDSIM_DATABASE_URL"}
    with subprocess.Popen(
        [sys.executable, *command], stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            assert any(address in line for line in process.stdout)
            yield address
        finally:
            process.terminate()
            process.communicate()


def settle(page, title):
    """Wait until the page with this title has been drawn to its end, charts and all."""
    expect(page.get_by_role("heading", name=title, level=1)).to_be_visible()
    expect(page.get_by_test_id("stPageLink").first).to_be_visible()
    expect(page.get_by_test_id("stApp")).to_have_attribute("data-test-script-state", "notRunning")
    expect(page.locator("[data-stale=true], [data-testid=stSkeleton]")).to_have_count(0)
    expect(page.get_by_test_id("stException")).to_have_count(0)
    for chart in page.get_by_test_id("stVegaLiteChart").all():
        expect(chart.locator(".role-mark").first).to_be_attached()
