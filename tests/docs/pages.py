"""The manual's pages, taken apart into code blocks, links and headings."""

import re
import shlex
from dataclasses import dataclass

from tests.helpers import ROOT

PAGES = sorted(
    path.relative_to(ROOT).as_posix() for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))
)
_FENCE = re.compile(r"(?:Save it as `([^`]+)`:\s+)?^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.M)


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    file: str | None
    """Where the page tells its reader to save it."""

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines()
        return [words for line in lines if (words := shlex.split(line, comments=True))]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    return [Block(kind, text, file or None) for file, kind, text in _FENCE.findall(read(page))]


def prose(page):
    return _FENCE.sub("", read(page))


def links(page):
    found = re.findall(r'\]\(([^)\s]+)\)|src="([^"]+)"', prose(page))
    return [link or image for link, image in found if "://" not in link + image]


def anchors(page):
    """As GitHub makes them from the headings."""
    titles = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
