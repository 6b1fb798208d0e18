"""Read what a page shows."""

from urllib.parse import parse_qs, urlsplit

from playwright.sync_api import expect

from tests.dashboard.browser import settle

TITLES = {
    "": "Overview",
    "hospital": "My hospital",
    "forgetting": "Did it get worse?",
    "drift": "Does it still fit?",
    "external": "At a new hospital",
    "history": "Where it comes from",
    "compare": "Compare runs",
    "study": "For a paper",
    "inside": "Inside the model",
    "sent": "What left each hospital",
    "try": "Try an image",
}


def tour(page):
    """Through the menu to each page in turn."""
    for path, title in TITLES.items():
        page.get_by_role("link", name=title).click()
        settle(page, title)
        expect(page.get_by_text("For research. Not for diagnosis.")).to_be_visible()
        yield path


def table(page, name):
    """Its cells' text, by each row's first cell and each column's title."""
    rows = page.locator(f"table[data-name={name}] tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )
    return {row[0]: dict(zip(rows[0], row, strict=True)) for row in rows[1:]}


def marks(page, kind, chart=0):
    """What a chart says of each of its marks, as a screen reader would hear it."""
    drawn = page.get_by_test_id("stVegaLiteChart").nth(chart).locator(f".mark-{kind}.role-mark > *")
    return drawn.evaluate_all("marks => marks.map(mark => mark.getAttribute('aria-label'))")


def download(page, button):
    with page.expect_download() as started:
        button.click()
    return started.value.path()


def with_interval(scores, key):
    low, high = scores["intervals"][key]
    return f"{scores[key]:.1%} {100 * low:.1f} to {high:.1%}"


def points(cell):
    return float(cell.split()[0].replace("\N{MINUS SIGN}", "-"))


def choices(page):
    return {key: value for key, (value,) in parse_qs(urlsplit(page.url).query).items()}
