"""Every relative link in the README, the changelog and docs/ leads to a file and a heading."""

import re
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.harness import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@cache
def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links_of(page):
    for block in tokens_of(page):
        for token in block.children or []:
            if token.type == "link_open":
                yield token.attrs["href"]
            elif token.type == "image":
                yield token.attrs["src"]


def anchors_of(page):
    """The anchors that GitHub gives the page's headings. It numbers those that repeat."""
    tokens = tokens_of(page)
    names = []
    anchors = set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(part.content for part in tokens[index + 1].children)
            name = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            repeats = names.count(name)
            anchors.add(f"{name}-{repeats}" if repeats else name)
            names.append(name)
    return anchors


def broken_links(page):
    broken = []
    for link in links_of(page):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists() or (url.fragment and url.fragment not in anchors_of(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / urlsplit(link).path for link in links_of(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) - linked == set()


def test_missing_files_and_headings_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `task=plan`, again\n\n"
        "[a](#taskplan-again) [b](page.md#taskplan-again) [c](#gone) ![d](gone.png)\n\n"
        "| Table |\n|---|\n| [e](gone.md) |\n"
    )
    assert broken_links(page) == ["#gone", "gone.png", "gone.md"]
