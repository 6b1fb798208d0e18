"""Every link in the manual leads somewhere, and every page can be reached."""

import posixpath
import re

import pytest

from tests.docs.pages import PAGES, anchors, links, prose
from tests.helpers import ROOT


def destination(page, link):
    path, _, anchor = link.partition("#")
    return posixpath.normpath(posixpath.join(page, "..", path)) if path else page, anchor


@pytest.mark.parametrize("page", PAGES)
def test_every_link_and_anchor_resolves(page):
    for link in links(page):
        target, anchor = destination(page, link)
        assert (ROOT / target).exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = {destination("README.md", link)[0] for link in links("README.md")}
    assert set(PAGES) - listed == {"README.md"}


@pytest.mark.parametrize("page", PAGES)
def test_every_source_path_exists(page):
    folders = "benchmarks|dashboard|fedsim|server|sites|tests"
    for path in re.findall(rf"`((?:{folders})/[\w./]*)[` ]", prose(page)):
        assert (ROOT / path).exists(), path
